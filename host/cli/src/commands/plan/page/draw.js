// Draws the facts that html.rs embeds. Names come from files, so they enter the document only as
// text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("plan").textContent);
const nodes = plan.nodes;

const COLOURS = ["#9ecbf5", "#fbc987", "#a9dfa5", "#d9b8f0", "#f5e98a", "#f5b1c4", "#9fe0dc"];
// A node's box, the grid that boxes stand on, and the most boxes in one row.
const BOX = { width: 148, height: 34, letters: 21 };
const GRID = { x: 160, y: 52, columns: 4, margin: 56, heading: 20 };

function html(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  for (const child of children) element.append(child);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS(byId("graph").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function coloured(element, device) {
  element.style.setProperty("--colour", COLOURS[plan.devices.indexOf(device) % COLOURS.length]);
  return element;
}

function table(rows) {
  const element = html("table", "");
  for (const cells of rows) element.append(html("tr", "", ...cells.map((c) => html("td", "", c))));
  return element;
}

function link(text, node) {
  if (!node) return text;
  const button = html("button", "link", text);
  button.onclick = () => select(node, true);
  return button;
}

// A heading with its contents, or nothing where there are none.
function part(heading, items, wrap) {
  return items.length ? [html("h2", "", heading), wrap(items)] : [];
}

const paragraphs = (items) => html("div", "", ...items.map((item) => html("p", "", item)));
const shortened = (text) => (text.length > BOX.letters ? "…" + text.slice(1 - BOX.letters) : text);
const producers = (node) => node.inputs.map((input) => nodes[input.node]).filter(Boolean);

// The runs of nodes that are in one layer, or in none.
function sections() {
  const all = [];
  for (const node of nodes) {
    if (!all.length || all.at(-1).layer !== node.layer) all.push({ layer: node.layer, nodes: [] });
    all.at(-1).nodes.push(node);
  }
  all.forEach((section, index) => {
    const outside = all.length === 1 ? "graph" : index === 0 ? "input" : "output";
    section.name = section.layer === null ? outside : `layer ${section.layer}`;
  });
  return all;
}

// Puts each node in the first row below its producers that has room. Gives the section's height.
function layOut(section, top, width) {
  const rows = [];
  const rowOf = new Map();
  for (const node of section.nodes) {
    let row = Math.max(-1, ...producers(node).map((producer) => rowOf.get(producer) ?? -1)) + 1;
    while (rows[row]?.length >= GRID.columns) row++;
    (rows[row] ??= []).push(node);
    rowOf.set(node, row);
  }
  const pull = (node) => producers(node).at(-1)?.x ?? width / 2;
  rows.forEach((row, depth) => {
    row.sort((a, b) => pull(a) - pull(b));
    row.forEach((node, column) => {
      node.x = width / 2 + (column - (row.length - 1) / 2) * GRID.x;
      node.y = top + GRID.heading + depth * GRID.y;
    });
  });
  return GRID.heading + rows.length * GRID.y;
}

// An edge that skips rows bows outwards, around the boxes between its ends.
function edge(from, to, width) {
  const [top, bottom] = [from.y + BOX.height, to.y];
  const skipped = Math.floor((bottom - top) / (GRID.y + GRID.heading));
  const bow = skipped && Math.min(105 + 22 * skipped, width / 2) * (from.x < width / 2 ? -1 : 1);
  const inside = (x) => Math.min(Math.max(x + bow, 0), width);
  const bend = Math.min((bottom - top) / 2, GRID.y / 2);
  const curve = `${inside(from.x)} ${top + bend} ${inside(to.x)} ${bottom - bend} ${to.x} ${bottom}`;
  const crosses = to.inputs.some((input) => input.crosses && nodes[input.node] === from);
  const look = crosses ? "edge crossing" : "edge";
  const path = svg("path", { class: look, d: `M${from.x} ${top} C${curve}` });
  for (const end of [from, to]) (end.edges ??= []).push(path);
  return path;
}

function box(node) {
  const name = node.layer === null ? node.name : node.name.replace(`blk.${node.layer}.`, "");
  const place = `translate(${node.x} ${node.y})`;
  node.box = svg(
    "g",
    { class: node.idle ? "node idle" : "node", transform: place, tabindex: 0, role: "button" },
    svg("title", {}, `${node.name} on ${node.device}`),
    svg("rect", { x: -BOX.width / 2, width: BOX.width, height: BOX.height, rx: 5 }),
    svg("text", { class: "name", y: 14 }, shortened(name)),
    svg("text", { y: 28 }, node.idle ? node.op : `${node.op}, ${node.time}`),
  );
  node.box.onclick = () => select(node, false);
  node.box.onkeydown = (event) => event.key === "Enter" && select(node, false);
  return coloured(node.box, node.device);
}

function drawGraph(all) {
  const graph = byId("graph");
  const width = GRID.columns * GRID.x + 2 * GRID.margin;
  let top = 0;
  all.forEach((section, index) => {
    const height = layOut(section, top, width);
    if (index % 2) graph.append(svg("rect", { class: "band", y: top, width, height }));
    graph.append(svg("text", { class: "band-name", x: 8, y: top + GRID.heading }, section.name));
    top += height;
  });
  for (const node of nodes) graph.append(...producers(node).map((from) => edge(from, node, width)));
  for (const node of nodes) graph.append(box(node));
  graph.setAttribute("width", width);
  graph.setAttribute("height", top);
}

function memoryOf(used) {
  const largest = Math.max(...plan.memory.map((other) => other.bytes));
  const bar = html("div", "bar");
  const rows = used.parts.map(({ name, bytes, size }, shade) => {
    bar.appendChild(html("span", `shade-${shade}`)).style.width = `${(100 * bytes) / largest}%`;
    return [html("span", "", html("span", `swatch shade-${shade}`), name), size];
  });
  const heading = html("h2", "", `Memory on ${used.device}: ${used.size}`);
  const arena = html("p", "quiet", used.arena);
  return coloured(html("section", "memory", heading, bar, table(rows), arena), used.device);
}

// A section in one line, with a cell for each node that does work.
function strip(section) {
  const cells = html("div", "cells");
  for (const node of section.nodes.filter((node) => !node.idle)) {
    node.cell = coloured(html("button", node.copies.length ? "cell copies" : "cell"), node.device);
    Object.assign(node.cell, { title: node.name, tabIndex: -1, onclick: () => select(node, true) });
    cells.append(node.cell);
  }
  return html("div", "strip", link(section.name, section.nodes[0]), cells);
}

function drawSummary(all) {
  const fallbacks = plan.fallbacks.map(({ text, node }) => link(text, nodes[node]));
  byId("summary").append(
    ...part(`Predicted time: ${plan.predicted}`, plan.costs, table),
    ...plan.memory.map(memoryOf),
    ...part("Nodes by device", all, (items) => html("div", "", ...items.map(strip))),
    ...part("Fallbacks", fallbacks, paragraphs),
  );
}

let selected = null;

function select(node, scroll) {
  selected = node;
  for (const marked of document.querySelectorAll(".selected, .fused")) {
    marked.classList.remove("selected", "fused");
  }
  for (const mark of [node.box, node.cell, ...(node.edges ?? [])]) mark?.classList.add("selected");
  const fused = node.fused.map((index) => nodes[index]);
  for (const member of fused) member.box.classList.add("fused");
  if (scroll) node.box.scrollIntoView({ block: "center", inline: "center" });

  const input = ({ name, type, node: producer }) => [link(name, nodes[producer]), type];
  byId("details").replaceChildren(
    html("h2", "", node.name),
    html("p", "", `${node.op} on `, coloured(html("span", "chip", node.device), node.device)),
    html("p", "reason", node.reason),
    ...part("On each device", node.verdicts, table),
    ...part("Copies that it causes", node.copies, paragraphs),
    ...part("Runs as", node.parts, table),
    ...part(`Fused ${node.fusion}`, fused.map((member) => [link(member.name, member), member.op]), table),
    ...part("Inputs", node.inputs.map(input), table),
    ...part("Results", node.outputs.map(({ name, type }) => [name, type]), table),
  );
}

// Dims the nodes that do not match the search, and gives those that do.
function search() {
  const query = byId("search").value.toLowerCase();
  const matches = nodes.filter((node) => {
    const words = [node.name, node.op, node.device, node.reason].join("\n").toLowerCase();
    const isMatch = words.includes(query);
    for (const mark of [node.box, node.cell]) mark?.classList.toggle("unmatched", !isMatch);
    return isMatch;
  });
  byId("found").textContent = query && `${matches.length} found`;
  return matches;
}

document.title = byId("title").textContent = plan.title;
byId("legend").append(...plan.devices.map((device) => coloured(html("span", "chip", device), device)));
byId("search").oninput = search;
byId("search").onkeydown = (event) => {
  const matches = event.key === "Enter" ? search() : [];
  if (matches.length) select(matches[(matches.indexOf(selected) + 1) % matches.length], true);
};
const allSections = sections();
drawGraph(allSections);
drawSummary(allSections);
