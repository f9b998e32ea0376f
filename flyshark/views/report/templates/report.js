"use strict";
// Text from the capture reaches the page only as text nodes.
const byId = (id) => document.getElementById(id);
const packets = JSON.parse(byId("packets").textContent);
const rows = [...document.querySelectorAll(".packet")];
const inspector = byId("inspector");
const BYTES_A_LINE = 8;
let current = null;

function element(name, ...children) {
  const made = document.createElement(name);
  made.append(...children);
  return made;
}

function showBytes(packet, offset = 0, size = 0) {
  const digits = packet.hex.match(/../g) ?? [];
  const letters = digits.map((pair) => (pair >= "20" && pair < "7f" ? String.fromCharCode(`0x${pair}`) : "."));
  const parts = [];
  for (let line = 0; line < digits.length; line += BYTES_A_LINE) {
    const end = Math.min(line + BYTES_A_LINE, digits.length);
    const [from, to] = [offset, offset + size].map((at) => Math.min(Math.max(at, line), end));
    const marked = (cells, joiner) => {
      const text = (a, b) => cells.slice(a, b).join(joiner);
      if (from === to) return [text(line, end)];
      return [from > line ? text(line, from) + joiner : "", element("mark", text(from, to)), to < end ? joiner + text(to, end) : ""];
    };
    parts.push(element("i", line.toString(16).padStart(4, "0")), "  ", ...marked(digits, " "));
    parts.push("   ".repeat(line + BYTES_A_LINE - end + 1), ...marked(letters, ""), "\n");
  }
  if (packet.length > digits.length) parts.push(element("i", `and ${packet.length - digits.length} more bytes`));
  byId("bytes").replaceChildren(...parts);
}

function branch(packet, [title, leaves], index) {
  const buttons = leaves.map(([label, offset, size]) => {
    const button = element("button", label);
    button.onfocus = button.onclick = () => {
      inspector.querySelector("[aria-pressed]")?.removeAttribute("aria-pressed");
      button.ariaPressed = "true";
      showBytes(packet, offset, size);
    };
    return button;
  });
  return Object.assign(element("details", element("summary", title), ...buttons), { open: index === 0 });
}

function inspect(row) {
  const order = Number(row.hash.slice(2));
  const packet = packets[order];
  current?.removeAttribute("aria-current");
  current = row;
  row.ariaCurrent = "true";
  byId("which").textContent = row.dataset.where;
  byId("route").textContent = packet.route;
  byId("what").textContent = row.querySelector(".text").textContent;
  byId("flags").replaceChildren(...[...row.querySelectorAll(".flag")].map((flag) => flag.cloneNode(true)));
  byId("fields").replaceChildren(...packet.tree.map((each, index) => branch(packet, each, index)));
  const partner = byId(`p${packet.partner}`);
  byId("partner").hidden = !partner;
  if (partner) {
    byId("partner").href = partner.hash;
    byId("partner").textContent = `${packet.partner > order ? "reply" : "request"}: ${partner.dataset.where}`;
  }
  showBytes(packet);
  inspector.hidden = false;
  document.body.classList.add("inspecting");
}

function go(row, block = "nearest") {
  if (!row?.matches(".packet")) return;
  row.closest("details").open = true;
  inspect(row);
  history.replaceState(null, "", row.hash);
  row.focus({ preventScroll: true });
  row.scrollIntoView({ block });
}

function close() {
  inspector.hidden = true;
  document.body.classList.remove("inspecting");
  current?.removeAttribute("aria-current");
  current?.focus();
}

const fields = () => [...byId("fields").querySelectorAll("summary, [open] button")];

function step(by, from) {
  if (inspector.contains(from)) return fields()[fields().indexOf(from) + by]?.focus();
  go(rows[rows.indexOf(from) + by]);
}

function nextFinding() {
  const at = rows.indexOf(current) + 1;
  go([...rows.slice(at), ...rows.slice(0, at)].find((row) => row.querySelector(".flag")), "center");
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#p']");
  if (!link) return;
  event.preventDefault();
  link.matches(".packet") ? go(link) : go(byId(link.hash.slice(1)), "center");
});

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const by = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 }[key];
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (by && target.closest(".packet, #fields")) step(by, target);
  else if (key === "Enter" && target === current && !inspector.hidden) fields()[1]?.focus();
  else if (key === "n") nextFinding();
  else if (key === "r" && current && !byId("partner").hidden) byId("partner").click();
  else if (key === "Escape") inspector.contains(target) ? current.focus() : close();
  else return;
  event.preventDefault();
});

byId("close").onclick = close;
byId("theme").hidden = false;
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
};

// Paper cannot be clicked open.
let folded = [];
onbeforeprint = () => (folded = [...document.querySelectorAll(".section:not([open])")]).forEach((each) => (each.open = true));
onafterprint = () => folded.forEach((each) => (each.open = false));

onhashchange = () => go(byId(location.hash.slice(1)), "center");
onhashchange();
