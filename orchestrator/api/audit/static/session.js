// One session: its heading, verification, waterfall and steps, followed while it runs.

import { get, pause, request, sessionPath } from "./api.js";
import { badge, button, count, duration, el, link, reconcile, set, statusName, statusTone } from "./dom.js";
import { drawPart, parts } from "./steps.js";
import { drawLane, endOf, lanes } from "./waterfall.js";

const FOLLOW_MS = 400;
const main = document.getElementById("session");

export async function openSession(id) {
  const page = el(".page");
  main.replaceChildren(page);
  main.scrollTop = 0;
  document.title = id ? `${id} · Audit` : "Audit";
  if (!id) {
    const about = "See what the model saw and wrote, what ran, what was refused, and whether the record is intact.";
    return page.append(el(".empty", el("h2", "Choose a session"), el("p", about)));
  }
  const [heading, proof, waterfall, steps] = [el(""), el(".proof"), el(".waterfall"), el(".steps")];
  const back = set(link("", "← All sessions"), { className: "back" });
  const draw = (responses) => {
    reconcile(heading, [summary(responses)], drawHeading);
    reconcile(waterfall, lanes(responses), drawLane);
    reconcile(steps, responses.flatMap(parts), drawPart);
  };
  page.append(back, heading, proof, waterfall, steps);
  verify(id, proof); // also if the session is too damaged to show
  try {
    const { responses } = await get(sessionPath(id));
    draw(responses);
    if (responses.at(-1).ended_at !== null) return;
    while (page.isConnected && responses.at(-1).ended_at === null) {
      await pause(FOLLOW_MS);
      responses[responses.length - 1] = (await latest(id)) ?? responses.at(-1);
      draw(responses);
    }
    verify(id, proof);
  } catch (error) {
    heading.replaceChildren(el(".empty", el("h2", "This session cannot be shown"), el("p", error.message)));
    for (const part of error.status === 404 ? [waterfall, steps, proof] : [waterfall, steps]) part.remove();
  }
}

/** Null if the server is away for a moment: a background response outlives it. */
async function latest(id) {
  try {
    return (await get(sessionPath(id), { alone: true })).responses[0];
  } catch (error) {
    if (error.status < 500) throw error;
    return null;
  }
}

function summary(responses) {
  const { id, status, tenant, model } = responses.at(-1);
  const steps = responses.flatMap((response) => response.steps);
  const sum = (of) => responses.reduce((total, response) => total + of(response), 0);
  const asked = responses.map(({ input }) => input.findLast(({ who }) => who === "user"));
  const tokens = [sum((each) => each.input_tokens), sum((each) => each.output_tokens)];
  return {
    id,
    status,
    title: asked.findLast(Boolean)?.text.slice(0, 200) || "Session",
    refused: steps.filter((step) => step.refused).length,
    unknown: steps.filter((step) => step.outcome === "unknown").length,
    facts: {
      Tenant: tenant,
      Model: model,
      Time: duration(sum((each) => endOf(each) - each.at)),
      Tokens: `${tokens[0].toLocaleString("en")} in, ${tokens[1].toLocaleString("en")} out`,
      "Calls sent": String(steps.filter((step) => step.dispatches && !step.recorded_in).length),
    },
  };
}

function drawHeading({ id, status, title, refused, unknown, facts }) {
  const exporting = button("Export", () =>
    download(id).catch((error) => exporting.replaceChildren(error.message)),
  );
  return el(
    "header.heading",
    el(".line", el("h2", title), exporting),
    el(
      ".line",
      badge(statusName(status), statusTone(status)),
      refused && badge(refused > 1 ? `${refused} refused batches` : "1 refused batch", "bad"),
      unknown && badge(count(unknown, "unknown outcome"), "warn"),
      el("code.id", id),
    ),
    el("dl", Object.entries(facts).map(([name, value]) => el("", el("dt", name), el("dd", value)))),
  );
}

async function download(id) {
  const bundle = await (await request(sessionPath(id, "/export"))).blob();
  const href = URL.createObjectURL(bundle);
  set(el("a"), { href, download: `${id}.jsonl` }).click();
  URL.revokeObjectURL(href);
}

async function verify(id, holder) {
  const turn = (holder.turn = Symbol());
  const show = (tone, verdict, detail, lines = []) => {
    if (holder.turn !== turn) return;
    holder.className = `proof ${tone}`;
    holder.replaceChildren(el("p", el("b", verdict), detail), el("ul", lines.map((line) => el("li", line))));
  };
  show("plain", "Verifying…");
  try {
    const report = await get(sessionPath(id, "/verify"));
    const remarks = report.remarks.map(({ log, text }) => [el("code", log), text]);
    const findings = [...report.findings, ...report.unfinished].map(({ place, event, problem }) => [
      el("code", event === null ? place : `${place} #${event}`),
      problem,
    ]);
    if (report.status === "unfinished") {
      show("warn", "Unfinished", `${count(report.unfinished_count, "response")} with no end, and no sign of tampering.`, findings);
    } else if (!report.intact) {
      show("bad", "Not intact", count(report.finding_count, "finding"), findings);
    } else if (report.remark_counts.running) {
      show("live", "Not sealed yet", "It is running, and is followed here. It is verified when it ends.");
    } else {
      const detail = `The chain, seals and rules hold for ${count(report.events, "event")}, as checked by this server.`;
      show("good", "Verified", detail, remarks);
    }
  } catch (error) {
    show("warn", "Not verified", error.message);
  }
}
