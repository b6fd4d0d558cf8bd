"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const built = data.points.filter((point) => point.status === "built");
const chosen = built.find((point) => point.number === data.choice.point);

const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"];
const SYMBOLS = ["circle", "diamond", "square", "triangle-up", "triangle-down", "pentagon"];
const INK = "#1c2430";
const RED = "#b3261e";
const SHORT = { embedding: "emb", classifier: "cls" };
const CONFIG = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};

const byId = (id) => document.getElementById(id);

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(
    Object.assign(document.createElement(tag), { textContent: text, className }),
  );
}

// Plotly reads its own subset of HTML in every label.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function layout(xTitle, yTitle) {
  const axis = (text) => ({ title: { text }, gridcolor: "#e9ecf0", zeroline: false, automargin: true });
  const legend = { orientation: "h", x: 0, yanchor: "bottom", itemclick: false, itemdoubleclick: false };
  return {
    font: { family: "system-ui, sans-serif", size: 12, color: INK },
    margin: { l: 56, r: 32, t: 32, b: 44 },
    modebar: { orientation: "v" },
    legend: { ...legend, y: 1.01 },
    hovermode: "closest",
    xaxis: axis(xTitle),
    yaxis: axis(yTitle),
  };
}

function drawHeader() {
  document.title = `${data.name}: edgemake sweep`;
  byId("name").textContent = data.name;
  byId("verdict").textContent = data.verdict;
  byId("counts").textContent = ["built", "invalid", "failed"]
    .map((status) => [data.points.filter((point) => point.status === status).length, status])
    .filter(([count]) => count)
    .map(([count, status]) => `${count} ${status}`)
    .join(", ");
  byId("methods").textContent = data.methods.join(" ");
  for (const note of data.notes) add(byId("notes"), "li", note);
}

// The points of the front that no other beats in both of a chart's measures. `sign` is -1 where more is better.
function leaders(points, x, sign) {
  const ordered = points
    .filter((point) => point.front)
    .sort((a, b) => sign * (a[x].value - b[x].value) || a.kl.value - b.kl.value);
  let lowest = Infinity;
  return ordered.filter((point) => point.kl.value < lowest && ((lowest = point.kl.value), true));
}

function hover(point) {
  const measures = [["size", "MB"], ["kl", "KL"], ["speed", "tok/s"]].filter(([name]) => point[name]);
  return [
    `<b>Point ${point.number}</b>`,
    ...data.axes.map((axis, i) => plain(`${axis}=${point.values[i]}`)),
    ...measures.map(([name, unit]) => `${point[name].text} ${unit}`),
  ].join("<br>");
}

// The first axis gives a point its colour, and the second its shape.
function drawScatter(id, x, xTitle, sign) {
  const points = built.filter((point) => point.kl && point[x]);
  if (!points.length) return byId(id).replaceWith("No point has both measures.");
  const distinct = (axis) => [...new Set(built.map((point) => point.values[axis]))];
  const [colours, shapes] = [distinct(0), distinct(1)];
  const shape = (value) => SYMBOLS[shapes.indexOf(value) % SYMBOLS.length];
  const at = (some) => ({ x: some.map((p) => p[x].value), y: some.map((p) => p.kl.value) });
  const quiet = { hoverinfo: "skip", showlegend: false };
  const line = { color: "#8b95a3", width: 1.5, dash: "dot" };
  const traces = [{ ...at(leaders(points, x, sign)), ...quiet, name: "front", mode: "lines", line }];
  const key = (name, marker, legend) => ({ x: [null], y: [null], mode: "markers", name: plain(name), marker, legend });

  colours.forEach((value, i) => {
    const own = points.filter((point) => point.values[0] === value);
    const color = COLOURS[i % COLOURS.length];
    const bars = (name) => ({ array: own.map((p) => p[name].margin), color: `${color}66`, thickness: 1, width: 0 });
    traces.push({
      ...at(own),
      mode: "markers+text",
      text: own.map((point) => (point.front && points.length <= 100 ? ` ${point.number} ` : "")),
      textposition: "top right",
      textfont: { size: 11, color },
      hovertext: own.map(hover),
      hoverinfo: "text",
      error_x: bars(x),
      error_y: bars("kl"),
      marker: {
        color,
        size: own.map((point) => (point.front ? 11 : 8)),
        symbol: own.map((point) => shape(point.values[1]) + (point.front ? "" : "-open")),
        opacity: 1,
        line: { width: 1.2, color: "#fff" },
      },
      cliponaxis: false,
      showlegend: false,
    });
    if (colours.length <= COLOURS.length) {
      traces.push(key(value, { color, size: 10 }, "legend2"));
    }
  });
  if (data.axes.length > 1 && shapes.length <= SYMBOLS.length) {
    shapes.forEach((value) => {
      traces.push(key(value, { color: INK, size: 9, symbol: shape(value) }, "legend"));
    });
  }
  if (points.includes(chosen)) {
    const marker = { symbol: "circle-open", size: 24, color: INK, line: { width: 2 } };
    traces.push({ ...at([chosen]), ...quiet, name: "chosen", mode: "markers", marker, cliponaxis: false });
  }

  const frame = layout(xTitle, "KL, nats a token");
  const titled = (axis, y) => ({ ...frame.legend, y, title: { text: plain(data.axes[axis] ?? "") } });
  Object.assign(frame, { showlegend: true, legend2: titled(0, data.axes.length > 1 ? 1.09 : 1.01), legend: titled(1, 1.01) });
  const kls = points.map((point) => point.kl.value);
  if (Math.min(...kls) > 1e-4 && Math.max(...kls) > 20 * Math.min(...kls)) frame.yaxis.type = "log";
  frame.shapes = data.limits[x].map((limit) => ({
    type: "line", x0: limit, x1: limit, yref: "paper", y0: 0, y1: 1, layer: "below",
    line: { color: RED, width: 1, dash: "dash" },
  }));
  frame.annotations = data.limits[x].map((limit) => ({
    text: "limit", x: limit, xanchor: "left", yref: "paper", y: 1, yanchor: "top",
    showarrow: false, font: { color: RED, size: 11 },
  }));
  return Plotly.newPlot(id, traces, frame, CONFIG);
}

function drawTable() {
  const body = byId("points").tBodies[0];
  const heads = byId("points").tHead.rows[0];
  const rows = data.table.rows.map((cells, i) => {
    const point = data.points[i];
    const kind = point === chosen ? "chosen" : point.excluded ? "excluded" : point.status;
    const element = add(body, "tr", "", kind);
    for (const cell of cells) add(element, "td", cell.text);
    return { element, cells };
  });
  data.table.titles.forEach((title, column) => {
    const head = add(heads, "th");
    const button = add(head, "button");
    for (const piece of title.split(/(?<=\.)/)) button.append(piece, document.createElement("wbr"));
    head.addEventListener("click", () => {
      const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of heads.cells) other.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      rows.sort((one, other) => {
        const [a, b] = [one.cells[column].order, other.cells[column].order];
        if (a === null || b === null) return (a === null) - (b === null);
        if (typeof a !== typeof b) return typeof a === "number" ? -1 : 1;
        return sign * (typeof a === "number" ? a - b : a.localeCompare(b, "en", { numeric: true }));
      });
      body.append(...rows.map((row) => row.element));
    });
  });
}

function drawLayers() {
  const probed = built.filter((point) => point.sensitivity.length);
  if (!probed.length) return byId("layers").remove();
  const traces = probed.map((point, i) => ({
    type: "bar",
    name: plain(`Point ${point.number}: ${point.label}`),
    x: point.sensitivity.map(([part]) => SHORT[part] ?? part.replace("layers.", "")),
    y: point.sensitivity.map(([, kl]) => kl),
    marker: { color: COLOURS[i % COLOURS.length] },
    hoverinfo: "x+y",
  }));
  const frame = { ...layout("Layer", "KL, nats a token"), showlegend: true };
  frame.xaxis.type = "category";
  return Plotly.newPlot("by-layer", traces, frame, CONFIG);
}

// Three columns to compare. They start on the chosen point, the smallest and the most faithful.
function drawSamples() {
  const points = built.filter((point) => point.sample !== null);
  if (!points.length) return byId("generations").remove();
  const least = (name) => points.reduce((a, b) => (b[name]?.value < a[name]?.value ? b : a));
  const first = new Set([chosen, least("size"), least("kl"), ...points]);
  for (const start of [...first].filter((point) => points.includes(point)).slice(0, 3)) {
    const card = add(byId("samples"), "article");
    const select = add(card, "select");
    select.setAttribute("aria-label", "Point");
    for (const point of points) add(select, "option", `${point.number}: ${point.values.join(", ")}`);
    const [measures, text] = [add(card, "p", "", "hint"), add(card, "p", "", "text")];
    const show = () => {
      const point = points[select.selectedIndex];
      measures.textContent = `${point.label}\n${point.size.text} MB` + (point.kl ? `, KL ${point.kl.text}` : "");
      text.replaceChildren();
      add(text, "span", point.prompt ?? "", "prompt");
      add(text, "span", point.sample, "sample");
    };
    select.selectedIndex = points.indexOf(start);
    select.addEventListener("change", show);
    show();
  }
}

drawHeader();
drawTable();
drawSamples();
Promise.all([
  drawScatter("by-size", "size", "Size, MB", 1),
  drawScatter("by-speed", "speed", "Decode, tokens a second", -1),
  drawLayers(),
]).then(() => (document.body.dataset.drawn = "true"));
