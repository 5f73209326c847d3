// Keeps the page current, and gives it its keys.
"use strict";

const EVERY_MS = document.querySelector(".dense") ? 5000 : 2000;
const TIMEOUT_MS = 15000;
const LIVE_S = 8;
const [main, pulse, pause, lost] = ["main", "pulse", "pause", "lost"].map((id) =>
  document.getElementById(id),
);
let { tag } = document.body.dataset;
let busy = false;

const paused = () => pause.getAttribute("aria-pressed") === "true";

function say(state, text) {
  pulse.className = state;
  pulse.textContent = text;
}

function sayAge(age) {
  if (document.getElementById("stale")) say("bad", "Out of date");
  else if (!age) say("", "No data");
  else if (age <= LIVE_S) say("good", "Live");
  else say("good", age < 120 ? `Read ${age} s ago` : `Read ${Math.floor(age / 60)} min ago`);
}

// Changes only what differs, so that focus, scroll, selection and open details stay.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const waiting = new Map();
  for (const child of old.childNodes) {
    if (!waiting.has(keyOf(child))) waiting.set(keyOf(child), []);
    waiting.get(keyOf(child)).push(child);
  }
  const children = [...fresh.childNodes].map((child) => {
    const kept = waiting.get(keyOf(child))?.shift();
    if (kept) patch(kept, child);
    return kept ?? child;
  });
  for (const gone of [...waiting.values()].flat()) gone.remove();
  arrange(old, children);
}

// An element is known by its id, a link by where it leads, and anything else by its kind.
function keyOf(node) {
  return `${node.nodeName} ${node.id || node.getAttribute?.("href") || ""}`;
}

// To move an element would end its focus and selection, so the others move around that one.
function arrange(parent, children) {
  const held = getSelection().isCollapsed ? document.activeElement : getSelection().anchorNode;
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next || child.contains(held)) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

async function refresh() {
  if (busy || document.hidden || paused()) return;
  busy = true;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const reply = await fetch(location.href, { headers: { "If-None-Match": tag }, signal });
    if (!reply.ok && reply.status !== 304) throw new Error(reply.statusText);
    const text = await reply.text();
    if (paused()) return;
    if (reply.ok) {
      const page = new DOMParser().parseFromString(text, "text/html");
      const focused = document.activeElement;
      patch(main, page.getElementById("main"));
      if (!focused.isConnected) document.getElementById(focused.id)?.focus({ preventScroll: true });
      document.title = page.title;
      tag = reply.headers.get("ETag");
    }
    lost.hidden = true;
    sayAge(reply.headers.get("Data-Age"));
  } catch {
    lost.hidden = false;
    say("bad", "Out of date");
  } finally {
    busy = false;
  }
}

// The neighbour on the map in that direction. Nodes fill its columns row by row.
function neighbour(node, key) {
  const nodes = [...main.querySelectorAll("details[open] .node")];
  const columns = getComputedStyle(node.parentElement).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
  if (!step) return null;
  const own = [...node.closest("details").querySelectorAll(".node")];
  const beyond = step < 0 ? nodes.indexOf(own[0]) - 1 : nodes.indexOf(own.at(-1)) + 1;
  return own[own.indexOf(node) + step] ?? nodes[beyond];
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("input")) {
    if (key === "Escape") target.blur();
    return;
  }
  const control = document.querySelector(`[aria-keyshortcuts="${CSS.escape(key)}"]`);
  const search = key === "/" && main.querySelector("input");
  const next = search || (target.matches(".node") && neighbour(target, key));
  if (control) control.click();
  else if (next) next.focus();
  else return;
  event.preventDefault();
});

pause.addEventListener("click", () => {
  pause.setAttribute("aria-pressed", !paused());
  if (paused()) say("", `Paused at ${new Date().toLocaleTimeString()}`);
  refresh();
});

document.addEventListener("visibilitychange", refresh);
if (main.querySelector(".nodes:empty")) requestAnimationFrame(() => setTimeout(refresh));
sayAge(document.body.dataset.age);
setInterval(refresh, EVERY_MS);
