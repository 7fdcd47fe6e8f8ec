// Moves the HIS chart with the sliders, in the browser: a round trip through Gradio takes twice as long as we allow.
(k, strength, first, last) => {
  const chart = document.querySelector("#his-chart .js-plotly-plot");
  if (!chart || first > last) return;
  const bars = chart.data.findIndex((trace) => trace.type === "bar");
  const y = chart.data[bars].customdata.map((weight, layer) => (first <= layer && layer <= last) * strength * weight);
  const layout = { meta: { k, first, last }, "shapes[0].x0": first - 0.5, "shapes[0].x1": last + 0.5 };
  Plotly.update(chart, { y: [y] }, layout, [bars]);
}
