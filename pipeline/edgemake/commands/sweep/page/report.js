"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const built = data.points.filter((point) => point.status === "built");
const chosen = built.find((point) => point.number === data.choice.point);

const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"];
const SYMBOLS = ["circle", "diamond", "square", "triangle-up", "triangle-down", "pentagon"];
const INK = "#1c2430";
const RED = "#b3261e";
const GREY = "#5b6675";
const [SIZE, SPEED] = ["size_mb", data.speed];
const SHORT = { embedding: "emb", classifier: "head" };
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
  byId("counts").textContent = ["built", "skipped", "invalid", "failed"]
    .map((status) => [data.points.filter((point) => point.status === status).length, status])
    .filter(([count]) => count)
    .map(([count, status]) => `${count} ${status}`)
    .join(", ");
  byId("methods").textContent = data.methods.join(" ");
  for (const note of data.notes) add(byId("notes"), "li", note);
}

// The points of the front that no other beats in both of a chart's measures.
function leaders(points, x, y) {
  const cost = (point, name) => data.metrics[name].sign * point.measures[name].value;
  const ordered = points
    .filter((point) => point.front)
    .sort((a, b) => cost(a, x) - cost(b, x) || cost(a, y) - cost(b, y));
  let lowest = Infinity;
  return ordered.filter((point) => cost(point, y) < lowest && ((lowest = cost(point, y)), true));
}

const figure = (point, name) => `${data.metrics[name].title}: ${point.measures[name].text}`;

function hover(point) {
  const values = data.axes.map((axis, i) => `${axis}=${point.values[i]}`);
  const figures = Object.keys(point.measures).map((name) => figure(point, name));
  return [`<b>Point ${point.number}</b>`, ...[...values, ...figures].map(plain)].join("<br>");
}

// A line across the chart for each limit, and for the float model. The axis grows to hold them.
function rules(name, axis, isLog) {
  const { limits, float } = data.metrics[name];
  const marks = limits.map((limit) => ({ ...limit, color: RED }));
  if (float !== null) marks.push({ at: float, text: "float model", color: GREY });
  const across = axis === "x" ? "y" : "x";
  return marks.map(({ at, text, color }) => ({
    type: "line", [`${axis}0`]: at, [`${axis}1`]: at,
    [`${across}ref`]: "paper", [`${across}0`]: 0, [`${across}1`]: 1,
    line: { color, width: 1.5, dash: color === RED ? "dash" : "dot" },
    label: {
      text: plain(text), font: { color, size: 11 },
      textposition: color === RED ? "end" : "middle", yanchor: color === RED ? "top" : "bottom",
      ...(axis === "x" && { textangle: 0, xanchor: "left" }),
    },
  })).filter((shape) => !isLog || shape.y0 > 0);
}

// Each number goes to the first free corner of its point. With none free, hovering still tells it.
function placeLabels(id, points, x, y) {
  const { xaxis, yaxis } = byId(id)._fullLayout;
  const spot = (point) => [xaxis.d2p(point.measures[x].value), yaxis.d2p(point.measures[y].value)];
  const reach = (point) => (point === chosen ? 13 : 7);
  const taken = points.map((point) => [...spot(point), reach(point), reach(point)]);
  const clash = (a, b) => Math.abs(a[0] - b[0]) < a[2] + b[2] && Math.abs(a[1] - b[1]) < a[3] + b[3];
  const named = points.filter((point) => point === chosen || point.front || points.length <= 12);
  const annotations = named.sort((a, b) => (b === chosen) - (a === chosen)).slice(0, 100).flatMap((point) => {
    const [text, [px, py]] = [`${point.number}`, spot(point)];
    const [w, h] = [4 * text.length + 2, 8];
    const box = [[1, -1], [1, 1], [-1, -1], [-1, 1], [1, 0], [-1, 0], [0, -1], [0, 1]]
      .map(([right, down]) => [px + right * (w + reach(point) + 1), py + down * (h + reach(point) + 1), w, h])
      .find((each) => !taken.some((other) => clash(each, other)));
    if (!box) return [];
    taken.push(box);
    const place = { xref: "paper", yref: "paper", x: box[0] / xaxis._length, y: 1 - box[1] / yaxis._length };
    return { ...place, text, xanchor: "center", yanchor: "middle", showarrow: false, borderpad: 0, font: { size: 11 } };
  });
  return Plotly.relayout(id, { annotations });
}

// The first axis gives a point its colour, and the second its shape.
async function drawScatter(id, x, y) {
  const points = built.filter((point) => point.measures[x] && point.measures[y]);
  Plotly.purge(id);
  const lacking = built.some((point) => point.measures[y]) ? "speed" : "quality";
  byId(id).textContent = points.length ? "" : `This sweep measured no ${lacking}.`;
  byId(id).classList.toggle("empty", !points.length);
  if (!points.length) return;
  const distinct = (axis) => [...new Set(built.map((point) => point.values[axis]))];
  const [colours, shapes] = [distinct(0), distinct(1)];
  const shape = (value) => SYMBOLS[shapes.indexOf(value) % SYMBOLS.length];
  const of = (some, name) => some.map((point) => point.measures[name].value);
  const at = (some) => ({ x: of(some, x), y: of(some, y) });
  const quiet = { hoverinfo: "skip", showlegend: false };
  const line = { color: "#8b95a3", width: 1.5, dash: "dot" };
  const traces = [{ ...at(leaders(points, x, y)), ...quiet, name: "front", mode: "lines", line }];
  const key = (name, marker, legend) => ({ x: [null], y: [null], mode: "markers", name: plain(name), marker, legend });

  colours.forEach((value, i) => {
    const own = points.filter((point) => point.values[0] === value);
    const color = COLOURS[i % COLOURS.length];
    const bars = (name) => ({ array: own.map((p) => p.measures[name].margin), color: `${color}66`, thickness: 1, width: 0 });
    traces.push({
      ...at(own),
      mode: "markers",
      hovertext: own.map(hover),
      hoverinfo: "text",
      error_x: bars(x),
      error_y: bars(y),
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

  const frame = layout(...[x, y].map((name) => plain(data.metrics[name].title)));
  const titled = (axis, y) => ({ ...frame.legend, y, title: { text: plain(data.axes[axis] ?? "") } });
  Object.assign(frame, { showlegend: true, legend2: titled(0, data.axes.length > 1 ? 1.11 : 1.01), legend: titled(1, 1.01) });
  const [least, most] = [Math.min(...of(points, y)), Math.max(...of(points, y))];
  const isLog = data.metrics[y].sign > 0 && least > 1e-4 && most > 20 * least;
  // Left alone, Plotly would label 0.2 as a small 2.
  if (isLog) Object.assign(frame.yaxis, { type: "log", dtick: "D2", tickformat: "~g" });
  frame.shapes = [...rules(x, "x", false), ...rules(y, "y", isLog)];
  // Unseen markers keep each line clear of the chart's edge.
  const spacers = frame.shapes.map((s) => (s.yref ? [s.x0, least] : [of(points, x)[0], s.y0]));
  const unseen = { mode: "markers", marker: { size: 36, opacity: 0 } };
  traces.push({ x: spacers.map(([a]) => a), y: spacers.map(([, b]) => b), ...quiet, ...unseen });
  const chart = await Plotly.newPlot(id, traces, frame, CONFIG);
  chart.on("plotly_relayout", (change) => change.annotations || placeLabels(id, points, x, y));
  await placeLabels(id, points, x, y);
}

function drawCharts() {
  const quality = data.qualities[byId("quality").selectedIndex];
  return Promise.all([drawScatter("by-size", SIZE, quality), drawScatter("by-speed", SPEED, quality)]);
}

function pointSelect(parent, points, start, show) {
  const select = add(parent, "select");
  select.setAttribute("aria-label", "Point");
  for (const point of points) add(select, "option", `${point.number}: ${point.values.join(", ")}`);
  select.selectedIndex = points.indexOf(start);
  select.addEventListener("change", () => show(points[select.selectedIndex]));
}

// A section of wrong answers. It starts on the chosen point, unless only others have any.
function drawMistakes(kind, meaning) {
  const counted = (point) => point[`${kind}_count`];
  const points = built.filter((point) => counted(point) !== null);
  if (!points.length) return byId(kind).remove();
  const show = (point) => {
    const [listed, count] = [point[kind], counted(point)];
    const more = count > listed.length ? `, of which these are the first ${listed.length}` : "";
    byId(`${kind}-count`).textContent = `${count} ${meaning}${more}`;
    const table = byId(`${kind}-examples`);
    table.hidden = !count;
    table.tBodies[0].replaceChildren();
    for (const each of listed) {
      const row = add(table.tBodies[0], "tr");
      for (const text of [each.line, each.prompt, each.wanted, each.answer]) add(row, "td", text);
    }
  };
  const start = [chosen, ...points].find((point) => point && counted(point)) ?? points[0];
  pointSelect(byId(`${kind}-point`), points, start, show);
  show(start);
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
  const [quality] = data.qualities;
  const cost = (point, name) => data.metrics[name]?.sign * point.measures[name]?.value;
  const best = (name) => points.reduce((a, b) => (cost(b, name) < cost(a, name) ? b : a));
  const first = new Set([chosen, best(SIZE), best(quality), ...points]);
  for (const start of [...first].filter((point) => points.includes(point)).slice(0, 3)) {
    const card = add(byId("samples"), "article");
    const show = (point) => {
      const figures = [SIZE, quality].filter((name) => point.measures[name]).map((name) => figure(point, name));
      measures.textContent = `${point.label}\n${figures.join(". ")}`;
      texts.replaceChildren();
      const answers = point.answers.map((each) => [`${each.prompt}\n`, each.answer]);
      for (const [prompt, sample] of answers.length ? answers : [[point.prompt ?? "", point.sample]]) {
        const text = add(texts, "p", "", "text");
        add(text, "span", prompt, "prompt");
        add(text, "span", sample, "sample");
      }
    };
    pointSelect(card, points, start, show);
    const [measures, texts] = [add(card, "p", "", "hint"), add(card, "div")];
    show(start);
  }
}

for (const name of data.qualities) add(byId("quality"), "option", data.metrics[name].title);
byId("quality").addEventListener("change", drawCharts);
drawHeader();
drawTable();
drawMistakes("lost", "wrong where the float model is right");
drawMistakes("wrong", "wrong in all");
drawSamples();
Promise.all([drawCharts(), drawLayers()]).then(() => (document.body.dataset.drawn = "true"));
