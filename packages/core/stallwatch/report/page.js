// Text from the log enters the page only as text nodes and attribute values, never as markup.
"use strict";

const PAGE = 100; // rows that the list grows by
const MAX_ROWS = 8, MAX_RING = 8, MAX_COLUMNS = 12, MAX_LABEL = 28; // of the graph
const { incidents, stacks } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function spoken(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)}ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)}s`;
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60);
  const two = (n) => String(n % 60).padStart(2, "0");
  return minutes < 60 ? `${minutes}m ${two(whole)}s` : `${Math.floor(minutes / 60)}h ${two(minutes)}m`;
}

function meta(incident, ...more) {
  const when = `${new Date(incident.at * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC`;
  return html("div", { class: "meta" },
    html("span", { class: `status ${incident.status}` }, incident.status),
    [incident.kind, when, ...more].map((fact) => fact && html("span", {}, fact)));
}

const section = (title, note, ...content) =>
  html("section", {}, html("h3", {}, title, html("span", { class: "note" }, note)), ...content);

// The wait graph

function graphOf({ cycle, waits, chain, causes, kind }) {
  const nodes = new Map(), edges = new Map();
  const node = (key, name, role = "") => {
    if (!nodes.has(key)) nodes.set(key, { name, role, next: [] });
    return nodes.get(key);
  };
  const link = (from, to, role = "") => {
    if (from.next.includes(to)) return;
    from.next.push(to);
    edges.set([from, to], role);
  };
  // By position, since two steps of a cycle may have one name.
  const shown = cycle.length > MAX_RING
    ? [...cycle.slice(0, MAX_RING - 1), `… ${cycle.length - MAX_RING + 1} more`] : cycle;
  const ring = shown.map((name, index) => node(index, name, "cycle"));
  ring.forEach((from, index) => link(from, ring[(index + 1) % ring.length], "cycle"));

  const inCycle = new Set(cycle);
  const named = (name) => inCycle.has(name) ? ring[Math.min(cycle.indexOf(name), ring.length - 1)] : node(name, name);
  for (const [from, to] of [...waits, ...chain.slice(1).map((name, index) => [chain[index], name])]) {
    if (!inCycle.has(from) || !inCycle.has(to)) link(named(from), named(to));
  }
  if (ring.length) return { nodes: [...nodes.values()], edges };

  // With no cycle, the way from the run down to each culprit, and on to what blocks it.
  causes.forEach(([blockedOn, where, paths], cause) => {
    for (const path of paths.filter((each) => each.length)) {
      let step = nodes.get(path.at(-1));
      if (!step) {
        path.forEach((name, depth) => {
          const child = node(JSON.stringify(path.slice(0, depth + 1)), name);
          if (step) link(step, child);
          step = child;
        });
      }
      step.role = "stuck";
      if (kind !== "dead_end") link(step, node(-1 - cause, where ? `${blockedOn} at ${where}` : blockedOn, "thing"));
    }
  });
  return { nodes: [...nodes.values()], edges };
}

// Columns from left to right, by distance from a node that nothing waits for.
function columnsOf(nodes) {
  const awaited = new Set(nodes.flatMap((node) => node.next)), columns = [];
  for (const root of [...nodes.filter((node) => !awaited.has(node)), ...nodes]) {
    if (root.column !== undefined) continue;
    root.column = 0;
    const queue = [root];
    for (const node of queue) {
      (columns[node.column] ??= []).push(node);
      for (const next of node.next.filter((each) => each.column === undefined)) {
        next.column = node.column + 1;
        queue.push(next);
      }
    }
  }
  // What is past a limit is drawn as one node that counts it.
  const merge = (many) => {
    const one = { name: `… ${many.length} more`, role: many[0].role };
    for (const node of many) node.drawnAs = one;
    return one;
  };
  if (columns.length > MAX_COLUMNS) {
    columns.splice(2, 0, [merge(columns.splice(2, columns.length - MAX_COLUMNS + 1).flat())]);
  }
  for (const column of columns) if (column.length > MAX_ROWS) column.push(merge(column.splice(MAX_ROWS - 1)));
  return columns;
}

function drawGraph(incident) {
  const { nodes, edges } = graphOf(incident);
  if (!edges.size) return null;
  const columns = columnsOf(nodes), HEIGHT = 28, PITCH = 38, GAP = 48, DIP = 30;
  const height = Math.max(...columns.map((column) => column.length)) * PITCH;
  const label = ({ name }) => {
    const letters = [...name], half = MAX_LABEL / 2;
    return letters.length > MAX_LABEL ? [...letters.slice(0, half - 1), "…", ...letters.slice(-half)].join("") : name;
  };
  const cells = (text) => [...text].reduce((sum, letter) => sum + (letter.codePointAt(0) > 0x2e7f ? 1.8 : 1), 0);
  let left = 2, bottom = height;
  for (const column of columns) {
    const width = Math.max(6, ...column.map((node) => cells(label(node)))) * 7.3 + 24;
    column.forEach((node, row) =>
      Object.assign(node, { left, width, y: height / 2 + (row - (column.length - 1) / 2) * PITCH }));
    left += width + GAP;
  }
  const paths = new Map();
  for (const [pair, role] of edges) {
    const [from, to] = pair.map((node) => node.drawnAs ?? node);
    if (from === to && pair[0] !== pair[1]) continue;
    if (to.left > from.left) {
      const start = from.left + from.width, end = to.left - 7, middle = (start + end) / 2;
      paths.set(`M${start} ${from.y}C${middle} ${from.y} ${middle} ${to.y} ${end} ${to.y}`, role);
    } else { // the way back goes underneath
      const start = from.left + from.width / 2 + 14, end = to.left + to.width / 2 - 14, low = height + DIP - 8;
      paths.set(`M${start} ${from.y + HEIGHT / 2}V${low - 10}q0 10 -10 10H${end + 10}q-10 0 -10 -10V${to.y + HEIGHT / 2 + 7}`, role);
      bottom = height + DIP;
    }
  }
  const arrow = (id) => svg("marker",
    { id, markerUnits: "userSpaceOnUse", markerWidth: 8, markerHeight: 8, refX: 1, refY: 4, orient: "auto" },
    svg("path", { d: "M0 0L8 4L0 8z" }));
  const picture = svg("svg", { width: left - GAP + 2, height: bottom, role: "img", "aria-label": incident.summary },
    svg("defs", {}, arrow("arrow"), arrow("arrow-cycle")),
    [...paths].map(([d, role]) => svg("path", { d, class: `edge ${role}` })),
    columns.flat().map((node) => svg("g", { class: `node ${node.role}` },
      svg("title", {}, node.name),
      svg("rect", { x: node.left, y: node.y - HEIGHT / 2, width: node.width, height: HEIGHT, rx: 6 }),
      svg("text", { x: node.left + node.width / 2, y: node.y }, label(node)))));
  const note = incident.kind === "livelock" ? "the loop is red"
    : `an arrow means “waits on”; the ${incident.cycle.length ? "cycle is" : "culprits are"} red`;
  return section("Wait graph", note, html("div", { class: "graph" }, picture));
}

// The timeline and the stacks

function drawTimeline({ spans }) {
  if (!spans.length) return null;
  const whole = spans.reduce((most, [, started]) => Math.max(most, started), 0.001);
  const rows = spans.map(([name, started, ended, state]) => {
    const length = started - (ended ?? 0), bar = html("div", { class: "bar" });
    bar.style.left = `${(1 - started / whole) * 100}%`;
    bar.style.width = `${(length / whole) * 100}%`;
    return html("div", { class: `span ${state}` },
      html("span", { title: name }, name), html("div", { class: "track" }, bar),
      html("span", {}, `${state} ${spoken(length)}`));
  });
  const axis = html("div", { class: "axis" }, html("span", {}, `${spoken(whole)} earlier`), html("span", {}, "the alert"));
  return section("Timeline", "the run's recent steps", rows, html("div", { class: "span" }, html("span", {}), axis, html("span", {})));
}

function drawStack([index, names], position) {
  const [frames, own] = stacks[index], stretches = [];
  frames.forEach((frame, depth) => {
    const mine = own.includes(depth);
    if (stretches.at(-1)?.mine !== mine) stretches.push({ mine, rows: [] });
    stretches.at(-1).rows.push(html("div", { class: mine ? "frame own" : "frame" }, frame));
  });
  const who = names.slice(0, 4).join(", ") + (names.length > 4 ? ` and ${names.length - 4} more` : "");
  return html("details", position < 3 ? { class: "stack", open: "" } : { class: "stack" },
    html("summary", {}, who),
    stretches.flatMap(({ mine, rows }) => mine || rows.length === 1 ? rows
      : html("details", { class: "library" }, html("summary", {}, `${rows.length} library frames`), rows)));
}

// The page

let current = null, matches = incidents, listed = 0;
const linkTo = (incident) => `#${encodeURIComponent(incident.id)}`;

function show() {
  current = incidents.find((incident) => linkTo(incident) === location.hash) ?? incidents[0];
  if (!current) return byId("detail").replaceChildren(html("h2", {}, "No incidents."));
  const isAdvice = (line) => line.startsWith("Try: "), facts = current.lines.filter((line) => !isAdvice(line));
  byId("detail").replaceChildren(html("article", {},
    meta(current, `id ${current.id}`, current.pid && `pid ${current.pid}`),
    html("h2", {}, current.summary),
    facts.length && html("pre", {}, facts.join("\n")),
    current.lines.filter(isAdvice).map((line) => html("p", { class: "advice" }, line)),
    current.after.length && html("div", { class: "after" }, current.after.map((line) => html("div", {}, line))),
    drawGraph(current),
    drawTimeline(current),
    current.stacks.length && section("Stacks", "innermost call last; your own code is highlighted", current.stacks.map(drawStack))));
  byId("detail").scrollTop = 0;
  markCurrent();
}

function markCurrent() {
  for (const row of byId("list").children) {
    if (row.getAttribute("href") === linkTo(current)) row.setAttribute("aria-current", "true");
    else row.removeAttribute("aria-current");
  }
}

function listMore() {
  byId("list").append(...matches.slice(listed, (listed += PAGE)).map((incident) =>
    html("a", { href: linkTo(incident) }, meta(incident), html("div", { class: "summary" }, incident.summary))));
  byId("more").hidden = listed >= matches.length;
  markCurrent();
}

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/), unresolved = byId("unresolved").checked;
  const text = (it) => it.text ??= [it.id, it.kind, it.status, it.run, it.summary, ...it.lines, it.causes].join(" ").toLowerCase();
  matches = incidents.filter((incident) =>
    !(unresolved && incident.status === "resolved") && words.every((word) => !word || text(incident).includes(word)));
  byId("count").textContent = `${matches.length.toLocaleString("en")} of ${incidents.length.toLocaleString("en")}`;
  byId("list").replaceChildren();
  listed = 0;
  listMore();
}

byId("search").addEventListener("input", filter);
byId("unresolved").addEventListener("change", filter);
byId("more").addEventListener("click", listMore);
addEventListener("hashchange", show);
show();
filter();
