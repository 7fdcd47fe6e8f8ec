// Moves the HIS chart with the sliders, in the browser, since a round trip through Gradio lags behind a drag.
(k, strength, first, last) => {
  const move = () => {
    const chart = document.querySelector("#his-chart .js-plotly-plot");
    if (!chart?.data) {
      window.hisChartTimer = setTimeout(move, 50); // Plotly is still loading
    } else if (first <= last) {
      const bars = chart.data.findIndex((trace) => trace.type === "bar");
      const y = chart.data[bars].customdata.map((weight, n) => (first <= n && n <= last ? strength * weight : 0));
      const layout = { meta: { k, first, last }, "shapes[0].x0": first - 0.5, "shapes[0].x1": last + 0.5 };
      Plotly.update(chart, { y: [y] }, layout, [bars]);
    }
  };
  clearTimeout(window.hisChartTimer);
  window.hisChartTimer = setTimeout(move);
}
