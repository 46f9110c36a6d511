// The address's fragment names the open session.

import { markOpen, startList } from "./list.js";
import { openSession } from "./session.js";

function route() {
  const id = location.hash.slice(1);
  document.body.classList.toggle("reading", Boolean(id));
  markOpen();
  openSession(id);
}

addEventListener("hashchange", route);
route();
startList();
