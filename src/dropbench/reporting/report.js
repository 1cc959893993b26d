const faint = { gridColor: "currentColor", gridOpacity: 0.12, domainOpacity: 0.3, tickOpacity: 0.3 };
const ink = { labelColor: "currentColor", titleColor: "currentColor", titleFontWeight: "normal", labelFontSize: 11 };
const config = {
  background: "transparent",
  font: "system-ui, sans-serif",
  view: { stroke: null },
  axis: { ...faint, ...ink, domainColor: "currentColor", tickColor: "currentColor" },
  axisQuantitative: { tickCount: 5 },
  legend: ink,
};

async function draw(element) {
  const source = element.querySelector("script");
  if (!source) return;
  const spec = { ...JSON.parse(source.textContent), width: "container", config };
  source.remove();
  await vegaEmbed(element, spec, { renderer: "svg", actions: false, mode: "vega-lite" });
  element.dataset.drawn = "yes";
}

// One chart at a time, so that the page answers while the rest are drawn. A folded chart has no width yet.
async function drawShown() {
  for (const element of document.querySelectorAll(".chart")) {
    if (element.closest("details:not([open])")) continue;
    await draw(element);
    await new Promise((resume) => setTimeout(resume));
  }
}

document.addEventListener("toggle", drawShown, true);
drawShown();
