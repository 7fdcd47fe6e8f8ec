// What the page does in the browser. All state is the server's; this only sends it events and smooths a drag.
window.hime = {
  // Names this browser tab's session, so that a reload finds it again.
  secret() {
    const fresh = crypto.getRandomValues(new Uint32Array(4)).join("-");
    try {
      return (sessionStorage.hime ??= fresh);
    } catch {
      return fresh; // storage is blocked
    }
  },
};

(() => {
  const find = (selector) => document.querySelector(selector);
  const on = (type, selector, act) =>
    document.addEventListener(type, (event) => {
      const target = event.target.closest?.(selector);
      if (target) act(target, event);
    });

  on("click", "[data-do]", (target) => hime.send(target.dataset.do, target.dataset.value));
  on("keydown", "mark[data-do]", (target, event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    target.click();
  });
  on("click", ".hime-copy", () => navigator.clipboard.writeText(find(".hime-link").href));

  // Gradio brings a slider's typed number into its range, but does not round it.
  on("focusout", "input[data-testid=number-input][step='1']", (box) => {
    if (!box.validity.stepMismatch) return;
    box.value = Math.round(box.valueAsNumber);
    box.dispatchEvent(new Event("input", { bubbles: true }));
  });

  // The layer range: two handles that cannot cross, and a drag across the plot.
  const plot = () => find("#his-chart svg");
  const handles = () => [find("#first-layer"), find("#last-layer")];
  let heldUntil = 0; // until then the handles are ahead of the server
  let anchor = null;
  const show = (first, last) => {
    handles().forEach((handle, end) => (handle.value = end ? last : first));
    // Where the handles meet, the one on top must be able to move.
    handles()[0].style.zIndex = first === plot().dataset.depth - 1 || (first === last && first > 0) ? 1 : 0;
    const shade = plot().querySelector(".range");
    shade.setAttribute("x", first);
    shade.setAttribute("width", last - first + 1);
  };
  const move = (first, last) => {
    heldUntil = Date.now() + 1500;
    show(first, last);
  };
  const send = () => {
    hime.send("layers", handles().map((handle) => handle.valueAsNumber));
    setTimeout(follow, 1600);
  };
  const follow = () => {
    if (!plot() || !handles()[0] || anchor !== null || Date.now() < heldUntil) return;
    const { depth, first, last } = plot().dataset;
    handles().forEach((handle) => (handle.max = depth - 1));
    find(".hime-range").style.setProperty("--depth", depth);
    show(+first, +last);
  };
  const layerAt = (event) => {
    const box = plot().getBoundingClientRect();
    const depth = +plot().dataset.depth;
    return Math.min(depth - 1, Math.max(0, Math.floor(((event.clientX - box.left) / box.width) * depth)));
  };
  on("input", ".hime-range input", (handle) => {
    const [first, last] = handles().map((each) => each.valueAsNumber);
    move(...(handle.id === "first-layer" ? [Math.min(first, last), last] : [first, Math.max(first, last)]));
  });
  on("change", ".hime-range input", send);
  on("pointerdown", "#his-chart figure > svg", (svg, event) => {
    anchor = { layer: layerAt(event), moved: false };
    svg.setPointerCapture(event.pointerId);
  });
  on("pointermove", "#his-chart", (_, event) => {
    if (!anchor || !(anchor.moved ||= layerAt(event) !== anchor.layer)) return;
    move(Math.min(anchor.layer, layerAt(event)), Math.max(anchor.layer, layerAt(event)));
  });
  for (const type of ["pointerup", "pointercancel"]) {
    document.addEventListener(type, () => {
      if (anchor?.moved) send();
      anchor = null;
    });
  }

  on("click", ".hime-save", (button) => {
    const plotly = button.parentElement.querySelector(".js-plotly-plot");
    if (plotly) return Plotly.downloadImage(plotly, { format: "svg", filename: button.closest(".block").id });
    const svg = button.parentElement.querySelector("svg").cloneNode(true);
    svg.setAttribute("width", 720);
    const file = new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" });
    const download = `${button.parentElement.dataset.name}.svg`;
    Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download }).click();
  });

  let explained = null;
  new MutationObserver(() => {
    follow();
    for (const chart of document.querySelectorAll(".js-plotly-plot:not(:has(~ .hime-save))")) {
      const button = Object.assign(document.createElement("button"), { className: "hime-button hime-save" });
      chart.after(Object.assign(button, { textContent: "SVG", ariaLabel: "Save this plot as SVG" }));
    }
    const why = find(".hime-why");
    const shown = why && why.querySelector("h2").textContent + why.querySelectorAll("svg").length;
    if (shown && shown !== explained) why.scrollIntoView({ block: "nearest" });
    explained = shown;
  }).observe(document.documentElement, { subtree: true, childList: true, attributeFilter: ["data-first", "data-last", "data-depth"] });

  // An app that was started again knows nothing of this page, which then loads again with its setting.
  let app = null;
  const watch = async () => {
    if (document.hidden && app !== null) return;
    try {
      const config = window.gradio_config;
      const answer = await (await fetch(`${config.root}${config.api_prefix}/app_id`)).text();
      if (!answer.includes("app_id")) throw new Error(answer);
      if ((app ??= answer) !== answer) {
        history.replaceState(null, "", find(".hime-link")?.href);
        location.reload();
      }
      document.body.classList.remove("hime-down");
    } catch {
      if (app !== null) document.body.classList.add("hime-down");
    }
  };
  setTimeout(watch, 500);
  setInterval(watch, 4000);
})();
