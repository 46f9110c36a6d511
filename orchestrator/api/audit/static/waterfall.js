// Generations and calls against time. The pauses between responses are left out.

import { duration, el, set } from "./dom.js";
import { anchor, callTone, generationTone } from "./steps.js";

const TICKS = [0, 0.25, 0.5, 0.75, 1];

/** When a response ended or, if it runs, the latest time that it can have reached. */
export const endOf = (response) =>
  response.ended_at ??
  response.steps.reduce((end, step) => Math.max(end, step.ended_at ?? step.at), Date.now());

/** One lane for each generation and call, as plain data. */
export function lanes(responses) {
  const total = responses.reduce((sum, response) => sum + endOf(response) - response.at, 0) || 1;
  const rows = [];
  let offset = 0;
  for (const response of responses) {
    const end = endOf(response);
    const steps = response.steps.filter(({ type }) => type === "generation" || type === "call");
    for (const step of steps) {
      const took = (step.ended_at ?? end) - step.at;
      const generated = step.type === "generation";
      rows.push({
        target: anchor(response.id, step.seq),
        label: generated ? `Generation ${step.number}` : step.tool || "call",
        kind: `${step.type}.${generated ? generationTone(step) : callTone(step)}`,
        alarm: step.refused ? "refused" : step.outcome === "unknown" ? "outcome unknown" : "",
        opens: rows.length > 0 && step === steps[0],
        start: (offset + step.at - response.at) / total,
        width: took / total,
        took,
      });
    }
    offset += end - response.at;
  }
  return rows.length ? [{ total }, ...rows] : [];
}

export function drawLane(lane) {
  if (lane.total) {
    const ticks = TICKS.map((share) => el("span", share ? duration(lane.total * share) : "0"));
    return el(".lane.axis", el("span"), el("span.ticks", ticks), el("span"));
  }
  const bar = el("span.bar");
  bar.style.setProperty("--start", `${lane.start * 100}%`);
  bar.style.setProperty("--width", `${lane.width * 100}%`);
  const row = el(
    `button.lane.${lane.kind}${lane.opens ? ".opens" : ""}`,
    el("span.label", lane.label, lane.alarm && el("b", lane.alarm)),
    el("span.track", bar),
    el("span.took", duration(lane.took)),
  );
  return set(row, { onclick: () => document.getElementById(lane.target).scrollIntoView() });
}
