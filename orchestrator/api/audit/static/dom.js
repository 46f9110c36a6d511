// Building the page. Strings only ever become text nodes.

// Controls, and the marks that reorder text and so can disguise a call's arguments.
const UNSEEN = /[\u0000-\u0008\u000b-\u001f\u007f-\u009f\u202a-\u202e\u2066-\u2069]/g;

const spelt = (text) =>
  text
    .replaceAll("\r\n", "\n")
    .replace(UNSEEN, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** An element from "tag.class.class". Empty children are left out. */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag || "div");
  node.className = classes.join(" ");
  for (const child of children.flat(Infinity)) {
    if (child) node.append(child instanceof Node ? child : spelt(String(child)));
  }
  return node;
}

export const set = Object.assign;
export const badge = (text, tone = "plain") => el(`span.badge.${tone}`, text);
export const link = (id, ...children) => set(el("a", children), { href: `#${id}` });
export const button = (text, onclick) => set(el("button", text), { type: "button", onclick });

const drawnFrom = new WeakMap();

/** Draw `items` in `parent`, and leave unchanged ones alone, with their selection and focus. */
export function reconcile(parent, items, draw) {
  const old = new Map([...parent.children].map((node) => [drawnFrom.get(node), node]));
  const nodes = items.map((item) => {
    const data = JSON.stringify(item);
    const node = old.get(data) ?? draw(item);
    old.delete(data);
    drawnFrom.set(node, data);
    return node;
  });
  for (const stale of old.values()) stale.remove();
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}

export const count = (number, thing) =>
  `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;

export function duration(ms) {
  if (ms < 1000) return `${Math.max(0, Math.round(ms))} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(ms < 10_000 ? 2 : 1)} s`;
  return `${Math.floor(ms / 60_000)} min ${Math.floor((ms % 60_000) / 1000)} s`;
}

export const utc = (at) => new Date(at).toISOString().slice(0, 19).replace("T", " ");

const STATUS = { completed: "good", in_progress: "live", failed: "bad", incomplete: "warn" };
export const statusTone = (status) => STATUS[status] ?? "plain";
export const statusName = (status) => (status === "in_progress" ? "running" : status);
export const words = (name) => name.replaceAll("_", " ");
