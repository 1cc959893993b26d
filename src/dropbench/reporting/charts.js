// Draws each figure's chart, and gives it a tooltip and a table of its numbers. Users' text enters only as text.

const faint = { gridColor: "currentColor", gridOpacity: 0.12, domainOpacity: 0.3, tickOpacity: 0.3 };
const ink = { labelColor: "currentColor", titleColor: "currentColor", titleFontWeight: "normal", labelFontSize: 11 };
const config = {
  background: "transparent",
  font: "system-ui, sans-serif",
  view: { stroke: null },
  axis: { ...faint, ...ink, domainColor: "currentColor", tickColor: "currentColor" },
  axisQuantitative: { tickCount: 5 },
  header: ink,
  legend: ink,
};
const FOLDED_WIDTH = 340; // a folded chart has no width, and is drawn all the same, for printing
const tooltip = document.querySelector("#tooltip");

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

const asText = (value) => (value === null || value === undefined ? "" : String(value));
const asRow = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));

function showTooltip(x, y, heading, rows) {
  tooltip.replaceChildren(element("b", heading), element("table", ...rows.map((cells) => asRow("td", cells))));
  tooltip.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const left = x + 16 + width < document.documentElement.clientWidth ? x + 16 : x - 16 - width;
  const top = y + 16 + height < innerHeight ? y + 16 : y - 16 - height;
  Object.assign(tooltip.style, { left: `${scrollX + Math.max(4, left)}px`, top: `${scrollY + Math.max(4, top)}px` });
}

function hideTooltip() {
  tooltip.hidden = true;
  document.querySelector(".cursor")?.remove();
}

// As in the CSV files, a cell that a spreadsheet would run as a formula gets a leading apostrophe.
function csvCell(value) {
  const text = typeof value === "string" && FORMULA.test(value) ? `'${value}` : asText(value);
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function rowsOf(spec) {
  const parts = [spec.layer, spec.vconcat, spec.hconcat, spec.concat, spec.spec].flat().filter(Boolean);
  return [...(spec.data?.values ?? []), ...parts.flatMap(rowsOf)].filter((row) => Object.keys(row).length);
}

class Figure {
  constructor(figure) {
    this.figure = figure;
    this.box = figure.querySelector(".chart");
    this.spec = JSON.parse(figure.querySelector("script").textContent);
    this.picker = figure.closest(".picking")?.querySelector("fieldset");
    this.rows = rowsOf(this.spec);
    this.columns = [...new Set(this.rows.flatMap(Object.keys))];
    const line = this.spec.layer?.find((layer) => layer.mark?.type === "line" && !layer.data);
    this.lines = line && { ...this.spec.encoding, ...line.encoding };
    this.drawing = Promise.resolve();
    figure.querySelector(".numbers").addEventListener("toggle", (event) => this.list(event.target), { once: true });
    this.picker?.addEventListener("change", () => this.draw());
    if (this.lines) this.listenAlongLines();
  }

  get picked() {
    return this.picker?.querySelector(":checked").value ?? ""; // empty for all
  }

  get width() {
    return this.box.clientWidth || this.drawnWidth || FOLDED_WIDTH;
  }

  draw() {
    return (this.drawing = this.drawing.then(() => this.drawNow()).catch(console.error));
  }

  async drawNow() {
    const { width, picked } = this;
    if (width === this.drawnWidth && picked === this.drawnPick) return;
    [this.drawnWidth, this.drawnPick] = [width, picked];
    const spec = structuredClone({ ...this.spec, width, autosize: { type: "fit-x", contains: "padding" }, config });
    if (picked) spec.data.values = spec.data.values.filter((row) => row[this.picker.dataset.field] === picked);
    this.shown = spec.data?.values;
    this.view?.finalize();
    const options = { renderer: "svg", actions: false, mode: "vega-lite", tooltip: () => {} };
    this.view = (await vegaEmbed(this.box, spec, options)).view;
    for (const kind of this.lines ? [] : ["pointermove", "click"]) {
      this.view.addEventListener(kind, (event, item) => this.describe(event, item?.tooltip));
    }
    this.box.dataset.drawn = "yes";
  }

  describe(event, row) {
    if (!row) return hideTooltip();
    const fields = this.columns.filter((name) => asText(row[name]));
    showTooltip(event.clientX, event.clientY, "", fields.map((name) => [name, asText(row[name])]));
  }

  // Lines may hide one another, so their tooltip gives them all, at the nearest place along the x axis.
  listenAlongLines() {
    const { box } = this;
    box.tabIndex = 0;
    for (const kind of ["pointermove", "pointerdown"]) {
      box.addEventListener(kind, (event) => {
        const distances = this.places().map(({ left }) => Math.abs(left - event.clientX));
        this.readLines(distances.indexOf(Math.min(...distances)), event.clientY);
      });
    }
    box.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
      if (!step) return;
      event.preventDefault();
      const index = Math.max(0, Math.min(this.places().length - 1, (this.index ?? -1) + step));
      this.readLines(index, box.getBoundingClientRect().top);
    });
    box.addEventListener("blur", hideTooltip);
  }

  places() {
    if (!this.box.dataset.drawn) return [];
    const scale = this.view.scale("x");
    const frame = this.box.querySelector(".role-frame").getScreenCTM();
    const values = new Set(this.shown.map((row) => row[this.lines.x.field]));
    const left = (value) => frame.e + frame.a * (scale(value) + (scale.bandwidth?.() ?? 0) / 2);
    return [...values].map((value) => ({ value, left: left(value) })).sort((one, other) => one.left - other.left);
  }

  readLines(index, top) {
    const place = this.places()[index];
    if (!place) return;
    this.index = index;
    const { x, y, color, strokeDash, detail } = this.lines;
    const rows = this.shown.filter((row) => row[x.field] === place.value);
    const names = [...new Set([color, detail, strokeDash].map((channel) => channel?.field).filter(Boolean))];
    const about = (this.spec.usermeta?.about ?? []).map((name) => rows[0][name]);
    const heading = [`${x.title ?? x.field} ${place.value}`, ...about, y.title].filter(Boolean).join(" · ");
    hideTooltip();
    const cells = (row) => [this.dot(row), ...names.map((name) => asText(row[name])), asText(row[y.field]) || "–"];
    showTooltip(place.left, top, heading, rows.map(cells));
    const cursor = Object.assign(element("i"), { className: "cursor" });
    const offset = place.left - this.box.getBoundingClientRect().left;
    Object.assign(cursor.style, { left: `${offset}px`, height: `${this.view.height() + 5}px` });
    this.box.append(cursor);
  }

  dot(row) {
    const [dot, field] = [element("span", "●"), this.lines.color?.field];
    if (field) dot.style.color = this.view.scale("color")(row[field]);
    return dot;
  }

  list(fold) {
    const { x, y } = this.spec.encoding ?? {};
    const header = this.columns.map((name) => [x, y].find((axis) => axis?.field === name)?.title || name);
    const cells = this.rows.map((row) => this.columns.map((name) => row[name]));
    const csv = [header, ...cells].map((row) => row.map(csvCell).join(",") + "\n").join("");
    const titles = [this.figure.closest("section")?.querySelector("h2"), this.figure.querySelector("figcaption b")];
    const name = titles.map((title) => title?.textContent).join(" ").toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-");
    const link = element("a", "Download as CSV");
    Object.assign(link, { download: `${name}.csv`, href: URL.createObjectURL(new Blob([csv], { type: "text/csv" })) });
    const body = element("tbody");
    for (const row of cells) body.append(asRow("td", row.map(asText)));
    const table = element("div", element("table", element("thead", asRow("th", header)), body));
    fold.append(link, Object.assign(table, { className: "scroll", tabIndex: 0 }));
  }
}

document.addEventListener("pointerdown", (event) => event.target.closest(".chart") || hideTooltip());
document.addEventListener("keydown", (event) => event.key === "Escape" && hideTooltip());

// One chart at a time and the folded ones last, so that the page answers while the rest are drawn.
(async () => {
  const figures = [...document.querySelectorAll("figure:has(.chart)")].map((figure) => new Figure(figure));
  const folded = (figure) => Boolean(figure.box.closest("details:not([open])"));
  for (const figure of figures.sort((one, other) => folded(one) - folded(other))) {
    // A finger leaves as soon as it is lifted, and its tooltip must stay.
    figure.box.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideTooltip());
    await figure.draw();
    new ResizeObserver(() => matchMedia("print").matches || figure.draw()).observe(figure.box);
    await new Promise((resume) => setTimeout(resume));
  }
})();
