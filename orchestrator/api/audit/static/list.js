// The list of sessions, and its filters.

import { get, pause } from "./api.js";
import { badge, duration, el, link, reconcile, statusName, statusTone } from "./dom.js";

const REFRESH_MS = 2000;
const TYPING_MS = 200;
const WHEN = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium", timeZone: "UTC" });
const [form, search, list, note, more] = ["filters", "search", "sessions", "list-note", "more"].map(
  (id) => document.getElementById(id),
);
let rows = [];
let hasMore = false;
let asked = 0; // grows with each change of filters, so that a late answer is dropped

const filters = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value));

async function load(after) {
  const mine = asked;
  try {
    const found = await get("sessions", after ? { ...filters(), after } : filters());
    if (mine !== asked) return;
    const last = found.sessions.at(-1)?.id;
    // Older pages stay, unless so much is new that there would be a gap above them.
    const joins = !after && found.has_more && rows[0]?.id >= last;
    const older = joins ? rows.filter((row) => row.id < last) : [];
    const newer = after ? rows.filter((row) => row.id >= after) : [];
    rows = [...newer, ...found.sessions, ...older];
    if (!older.length) hasMore = found.has_more;
    draw();
  } catch (error) {
    if (mine === asked) note.textContent = error.message;
  }
}

function draw() {
  const text = search.value.trim().toLowerCase();
  const shown = rows.filter((row) =>
    [row.id, row.preview, row.model, row.tenant].some((each) => each.toLowerCase().includes(text)),
  );
  reconcile(list, shown, drawRow);
  markOpen();
  const narrowed = text || Object.keys(filters()).length;
  note.textContent = shown.length ? "" : narrowed ? "No session matches." : "No sessions yet.";
  more.hidden = !hasMore;
}

function drawRow(row) {
  const absent = row.erased_at ? "Erased" : row.visible ? "No preview" : "Not stored";
  const status = el(`span.dot.${statusTone(row.status)}`);
  status.title = statusName(row.status);
  const flags = [
    row.status !== "completed" && badge(statusName(row.status), statusTone(row.status)),
    row.ended_by === "approval" && badge("asks approval", "ask"),
    row.refused && badge("refused batch", "bad"),
    row.unknown && badge("outcome unknown", "warn"),
  ].filter(Boolean);
  const took = row.ended_at && duration(row.ended_at - row.created_at);
  return link(
    row.id,
    status,
    el(row.preview ? "span.title" : "span.title.absent", row.preview || absent),
    el("span.took", took),
    el("span.meta", `${WHEN.format(row.created_at)} · ${row.tenant} · ${row.model}`),
    flags.length && el("span.flags", flags),
  );
}

export function markOpen() {
  for (const row of list.children) row.ariaCurrent = row.hash === location.hash ? "page" : null;
}

export async function startList() {
  let typing;
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = ({ target }) => {
    if (target === search) {
      if (/^resp_[0-9a-f]{32}$/.test(search.value.trim())) location.hash = search.value.trim();
      return draw();
    }
    asked += 1;
    rows = [];
    clearTimeout(typing);
    typing = setTimeout(load, TYPING_MS);
  };
  more.onclick = () => load(rows.at(-1)?.id);
  await load();
  for (;;) {
    await pause(REFRESH_MS);
    if (!document.hidden) await load();
  }
}
