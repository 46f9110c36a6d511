// What the model wrote, and on request its raw text, its prompt and the gate's verdict.

import { useState } from "preact/hooks";
import { sessionPath } from "./api.js";
import { following } from "./following.js";
import { duration, tokens, words } from "./format.js";
import { useLoaded } from "./loading.js";
import { Badge, Copy, Facts, Fold, html, Name, Pending, save, spelt, Toggle } from "./parts.js";
import { useHoldsSought } from "./sought.js";
import { Line, Text } from "./text.js";

const FOLLOW_MS = 1000;
const RECHECK_MS = 5000; // a prompt quotes earlier turns, which may be erased while it is open
const RULINGS = {
  dispatch: ["allowed", "good"],
  ask: ["needs approval", "ask"],
  hand_back: ["handed to the client", "plain"],
  reject: ["rejected", "warn"],
  refuse: ["not run", "bad"],
  withhold: ["withheld", "bad"],
};
const HAS_OWN_STEP = ["dispatch", "ask"];
const RAW_SOURCES = { inserted: "Inserted by the server", discarded: "Discarded, and written again" };

export function Generation({ step, turn }) {
  const [inspected, setInspected] = useState(false);
  const growing = step.ended_at === null && turn.ended_at === null;
  const who = step.summarising ? "summary" : (step.agent ?? "assistant");
  const thinking = html`<b>reasoning</b><${Line} text=${step.reasoning} />`;
  const calls = step.calls.filter((call) => !HAS_OWN_STEP.includes(call.action));
  return html`<div class="said generation">
    <h4><${Name} text=${who} /></h4>
    <div class="body">
      ${step.reasoning && html`<${Fold} kind="aside" summary=${thinking} opened=${growing && !step.text}>
        <div class="pane"><${Text} text=${step.reasoning} kind="prose reasoning" growing=${growing} /></div>
      <//>`}
      ${step.text && html`<${Text} text=${step.text} growing=${growing} excerpt=${3000} />`}
      ${step.sources.map((cited) => html`<${Source} cited=${cited} />`)}
      ${!step.text && !step.reasoning && !step.refused && html`<p class="note">${silence(step, turn, growing)}</p>`}
      <${Trouble} step=${step} turn=${turn} />
    </div>
    <${Toggle} open=${inspected} set=${setInspected}>Inspect<//>
    ${calls.map((call) => html`<${WrittenCall} call=${call} />`)}
    ${inspected && html`<${Inspection} step=${step} turn=${turn} growing=${growing} />`}
  </div>`;
}

// The address is text and no link: a stranger chose it.
function Source({ cited }) {
  const summary = html`<b>cites ${cited.source}</b><${Line} text=${`${cited.title} ${cited.place}`} />`;
  return html`<${Fold} kind="aside source" summary=${summary}>
    <div class="pane">
      <${Text} text=${cited.place} kind="code" />
      <h5>Cited for</h5>${cited.statements.map((text) => html`<${Text} text=${text} />`)}
    </div>
  <//>`;
}

function Trouble({ step, turn }) {
  if (step.refused) {
    return html`<p class="callout bad">
      <b>Batch refused: ${words(step.verdict)}.</b> ${spelt(step.message)} No call of this batch ran.
    </p>`;
  }
  const isSaidAtTheEnd = turn.error?.includes(step.message);
  return step.message && !isSaidAtTheEnd && html`<p class="callout warn">${spelt(step.message)}</p>`;
}

function silence(step, turn, growing) {
  if (growing) return "Writing…";
  if (step.calls.length) return step.calls.length > 1 ? `Made ${step.calls.length} calls` : "Made a call";
  return turn.content === "kept" ? "Wrote nothing" : `Tokens: ${tokens(step)}`;
}

function WrittenCall({ call }) {
  const [label, tone] = RULINGS[call.action] ?? [words(call.action ?? "being written"), "plain"];
  const summary = html`
    <b><${Name} text=${call.name || "call"} /></b><${Line} text=${call.arguments} />
    ${!call.complete && html`<${Badge} tone="bad">broken<//>`}<${Badge} tone=${tone}>${label}<//>
  `;
  return html`<${Fold} kind="call ${tone}" summary=${summary} opened=${useHoldsSought(call.arguments)}>
    <div class="pane">
      <h5>Arguments</h5><${Text} text=${call.arguments} kind="code" />
      ${call.reason && html`<p class="note">${spelt(call.reason)}</p>`}
    </div>
  <//>`;
}

function Inspection({ step, turn, growing }) {
  const rulings = step.calls.map((call) => `${call.name || "call"}: ${RULINGS[call.action]?.[0] ?? call.action ?? "not judged"}`);
  const facts = {
    Verdict: step.verdict && words(step.verdict),
    Rulings: rulings.join(", "),
    Finish: step.finish,
    Model: step.model,
    Engine: step.engine,
    Mode: [step.mode, step.format].filter(Boolean).join(", "),
    Without: step.without.join(", "),
    Took: step.ended_at !== null && duration(step.ended_at - step.at),
    Tokens: step.finish && tokens(step),
  };
  return html`<div class="panel">
    <${Facts} facts=${facts} />
    ${turn.content === "kept" && html`
      <${Raw} step=${step} turn=${turn} growing=${growing} />
      <${Fold} kind="aside prompt" summary=${html`<b>Prompt</b>`}><${Prompt} step=${step} turn=${turn} /><//>
    `}
  </div>`;
}

const Exact = ({ text, file }) => html`
  <${Copy} text=${text} />
  <button class="small" onClick=${() => save(new Blob([text]), file)}>Download</button>
`;

function Raw({ step, turn, growing }) {
  const load = async (get) => (await get(sessionPath(turn.id), { alone: true })).responses[0];
  const { data, error } = useLoaded(turn.id, following(turn.id, load), { every: growing ? FOLLOW_MS : 0 });
  const runs = data?.steps.find(({ seq, type }) => seq === step.seq && type === step.type)?.raw;
  if (!runs) return html`<${Pending} error=${error} />`;
  const written = runs.map(({ text }) => text).join("");
  return html`<section class="exact raw">
    <header>
      <h5>${step.format ? "Raw output" : "Chunks, as the engine parsed them"}</h5>
      <${Exact} text=${written} file="${turn.id}-output-${step.number}.txt" />
    </header>
    <div class="sheet">
      ${runs.map(({ source, text }) => html`<div class=${source}>
        ${RAW_SOURCES[source] && html`<h5>${RAW_SOURCES[source]}</h5>`}
        <${Text} text=${text} kind="code" growing=${growing} excerpt=${20_000} />
      </div>`)}
    </div>
  </section>`;
}

function Prompt({ step, turn }) {
  const load = (get) => get(sessionPath(turn.id, "/prompt"), { generation: step.number });
  const { data: prompt, error } = useLoaded(turn.id, load, { every: RECHECK_MS });
  if (!prompt) return html`<${Pending} error=${error} />`;
  return html`<section class="exact">
    <header>
      <h5>${prompt.rendered ? "The exact prompt" : "The request that the engine rendered"}</h5>
      <${Badge} tone=${prompt.matches ? "good" : "bad"}>${prompt.matches ? "matches" : "does not match"} the logged hash<//>
      <${Exact} text=${prompt.text} file="${turn.id}-prompt-${step.number}.${prompt.rendered ? "txt" : "json"}" />
    </header>
    <div class="sheet" tabindex="0"><${Text} text=${prompt.text} kind="code" excerpt=${20_000} /></div>
  </section>`;
}
