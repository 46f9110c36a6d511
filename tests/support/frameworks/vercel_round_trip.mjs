// One tool round trip with the Vercel AI SDK.
// Arguments: the server's URL, the provider, and "stream" or "whole".
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, provider, delivery] = process.argv.slice(2);
const connection = { name: "orchestrator", baseURL: `${url}/v1`, apiKey: "none" };
const openai = createOpenAI({ baseURL: connection.baseURL, apiKey: "none" });
const reasoning = { forceReasoning: true, reasoningSummary: "auto" };
const choices = {
  responses: { model: openai.responses("scripted"), providerOptions: { openai: reasoning } },
  unstored: {
    model: openai.responses("scripted"),
    providerOptions: { openai: { ...reasoning, store: false } },
  },
  chat: { model: openai.chat("scripted") },
  compatible: { model: createOpenAICompatible(connection)("scripted") },
};

const weather = tool({
  description: "The weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `sun over ${city}`,
});
const result = await (delivery === "stream" ? streamText : generateText)({
  ...choices[provider],
  prompt: "Weather in Oslo?",
  tools: { weather },
  stopWhen: stepCountIs(3),
  maxRetries: 0,
  onError: ({ error }) => {
    throw error;
  },
});
const steps = await result.steps;
console.log(JSON.stringify(steps.map((step) => [step.reasoningText ?? "", step.text])));
