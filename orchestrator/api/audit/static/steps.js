// The steps of a turn besides what the model wrote: calls, approvals and notes.

import { count, duration, words } from "./format.js";
import { Generation } from "./generation.js";
import { Images } from "./images.js";
import { Badge, Facts, Fold, html, Meta, Name, Open, Status, Time } from "./parts.js";
import { useHoldsSought } from "./sought.js";
import { Line, Text } from "./text.js";

const CALL_TONES = { ok: "good", error: "bad", unknown: "warn", running: "live", suspended: "ask" };

const standing = (call) => call.outcome ?? (call.ended_at === null ? "running" : "suspended");
export const callTone = (call) => CALL_TONES[standing(call)] ?? "plain";
const toolOf = (step) => html`<b><${Name} text=${[step.server, step.tool].filter(Boolean).join(".") || "call"} /></b>`;

export function Step(props) {
  const kinds = { generation: Generation, call: Call, approval: Approval, note: Note };
  return html`<${kinds[props.step.type] ?? Other} ...${props} />`;
}

/** Links to responses that are not on this line of the session. */
export const Links = ({ title, links }) =>
  links.map((link) => html`<p class="elsewhere" key=${link.id}>
    <${Open} id=${link.id}>${title} →<//>
    <${Meta} parts=${[link.agent ?? link.model, html`<${Time} at=${link.at} />`]} />
    <${Status} status=${link.status} />
  </p>`);

function Call({ step, turn, target }) {
  const unknown = step.outcome === "unknown";
  const told = [step.result, step.notice].filter(Boolean).join("\n\n");
  const isTarget = Boolean(target.item) && step.id === target.item;
  const holdsSought = useHoldsSought(step.arguments, told);
  const notes = [
    step.by_client && "run by the client",
    step.cut_from && `cut from ${count(step.cut_from, "byte")}`,
    step.progress && html`last progress: <${Name} text=${step.progress} />`,
    step.dispatches > 1 && `sent ${step.dispatches} times`,
    step.recorded_in && html`<${Open} id=${step.recorded_in}>not sent: the result is from the record<//>`,
    step.id && html`<code class="id">${step.id}</code>`,
    `event #${step.seq}`,
  ];
  const summary = html`
    ${toolOf(step)}<${Line} text=${step.arguments} />
    ${step.ended_at === null && step.progress && html`<${Line} text=${step.progress} />`}
    ${step.ended_at !== null && html`<span class="meta">${duration(step.ended_at - step.at)}</span>`}
    <${Badge} tone=${callTone(step)}>${unknown ? "outcome unknown" : words(standing(step))}<//>
  `;
  return html`<div class="step" id=${step.id}>
    <${Fold} kind="call ${callTone(step)}" summary=${summary} opened=${isTarget || holdsSought}>
      ${turn.content === "kept" && html`<div class="panes">
        <div class="pane"><h5>Arguments</h5><${Text} text=${step.arguments} kind="code" /></div>
        <div class="pane">
          <h5>What the model was told</h5><${Text} text=${told} kind="code" />
          <${Images} log=${turn.id} item=${step.id} count=${step.images} />
        </div>
      </div>`}
      <footer><${Meta} parts=${notes} /></footer>
    <//>
    ${unknown && html`<p class="callout warn">It was sent, and no result was logged. Ask the tool whether it ran.</p>`}
    <${Links} title="Sub-agent" links=${step.sub_agents} />
  </div>`;
}

/** What a request for approval asks of a user, if it is a tool's question or a sign-in. */
function questionIn(step) {
  if (!step.is_question) return null;
  try {
    const { tool, message, schema, url } = JSON.parse(step.arguments);
    return { tool, message: String(message), schema, url };
  } catch {
    return { message: "" }; // erased
  }
}

function fieldText(name, field, schema) {
  const titled = field?.oneOf ?? field?.items?.anyOf;
  const choices = field?.enum ?? field?.items?.enum ?? titled?.map?.((option) => option?.const);
  return [
    field?.description ?? field?.title,
    choices?.join?.(" / ") ?? field?.type,
    schema.required?.includes?.(name) && "required",
    field?.default !== undefined && `default ${JSON.stringify(field.default)}`,
  ].filter((part) => typeof part === "string").join(", ") || "any value";
}

/** A page's address is text and no link: its server chose it, and a sign-in is its user's alone. */
function Question({ question: { message, schema, url } }) {
  const fields = Object.entries(schema?.properties ?? {}).map(([name, field]) => [name, fieldText(name, field, schema)]);
  return html`<div class="pane">
    <h5>Question</h5><${Text} text=${message} />
    <${Facts} facts=${url ? { "Page to visit": String(url) } : Object.fromEntries(fields)} />
  </div>`;
}

const verdictOf = (approved, question) => (question ? ["declined", "answered"] : ["denied", "approved"])[Number(approved)];

function Answer({ answer: { approved, user, key, at }, question }) {
  const verdict = verdictOf(approved, question);
  const who = [user, key && (user ? `(${key})` : key)].filter(Boolean).join(" ");
  return html`<span>
    <b class=${approved ? "good" : "bad"}>${verdict[0].toUpperCase() + verdict.slice(1)}</b>
    ${who && html` by <${Name} text=${who} />`}, <${Time} at=${at} />
  </span>`;
}

function Approval({ step, turn, line }) {
  const question = questionIn(step);
  const asker = toolOf(question?.tool ? { server: step.server, tool: String(question.tool) } : step);
  if (step.standing !== "asked") {
    const answer = { approved: step.standing === "approved", user: turn.user, key: step.actor, at: step.at };
    return html`<p class="step answer"><${Answer} answer=${answer} question=${question} /> <code>${asker}</code></p>`;
  }
  const { answer } = step;
  const [label, tone] = answer
    ? [verdictOf(answer.approved, question), answer.approved ? "good" : "bad"]
    : step.awaiting ? [question ? "awaits an answer" : "awaits approval", "ask"] : ["never answered", "plain"];
  const summary = html`${asker}<${Line} text=${question?.message ?? step.arguments} /><${Badge} tone=${tone}>${label}<//>`;
  const place = line.indexOf(answer?.response) + 1;
  return html`<div class="step approval" id=${step.id}>
    <${Fold} kind="call ask" summary=${summary} opened=${useHoldsSought(step.arguments)}>
      ${question
        ? html`<${Question} question=${question} />`
        : html`<div class="pane"><h5>Arguments</h5><${Text} text=${step.arguments} kind="code" /></div>`}
    <//>
    ${answer && html`<p class="answer">
      <${Answer} answer=${answer} question=${question} />
      <${Open} id=${answer.response}>${place ? `in turn ${place}` : "in another branch"} →<//>
    </p>`}
  </div>`;
}

const Note = ({ step }) => html`<div class="step note"><${Text} text=${step.text} excerpt=${200} /></div>`;

/** A kind of step that has no drawing of its own. */
function Other({ step: { type, seq, at, ...fields } }) {
  const given = Object.entries(fields).filter(([, value]) => value !== null && value !== "");
  const facts = given.map(([name, value]) => [words(name), typeof value === "string" ? value : JSON.stringify(value)]);
  const summary = html`<b>${words(type)}</b><${Line} text=${facts.map(([, value]) => value).join(" · ")} />`;
  return html`<div class="step">
    <${Fold} kind="call plain" summary=${summary}><div class="pane"><${Facts} facts=${Object.fromEntries(facts)} /></div><//>
  </div>`;
}
