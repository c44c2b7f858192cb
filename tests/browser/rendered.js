// Describes a report as the browser has laid it out. All positions are in the page's pixels.
(() => {
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const box = (element) => {
    const { left, right, top, bottom } = element.getBoundingClientRect();
    return { left, right, top, bottom, x: (left + right) / 2, y: (top + bottom) / 2 };
  };
  const label = (element) => ({ ...box(element), text: element.textContent });
  const mark = (group) => ({
    ...box(group.lastElementChild),
    kind: group.classList[1],
    text: group.querySelector("title").textContent,
  });
  const curve = (path) => ({
    ...box(path),
    segments: path.getAttribute("d").split("M").length - 1,
    colour: getComputedStyle(path).stroke,
    dashes: getComputedStyle(path).strokeDasharray,
  });
  const point = (circle) => ({ ...box(circle), fill: getComputedStyle(circle).fill });
  const run = (group) => ({
    curve: all(group, ".curve").map(curve)[0] ?? null,
    band: all(group, ".band").map(box)[0] ?? null,
    not_finite: all(group, ".not-finite").map(box)[0] ?? null,
    points: all(group, ".point").map(point),
    marks: all(group, ".mark").map(mark),
  });
  const plot = (figure) => ({
    ...box(figure.querySelector(".plot")),
    title: figure.querySelector("h3").textContent,
    caption: figure.querySelector("figcaption").innerText,
    remark: figure.querySelector("text.remark")?.textContent ?? "",
    x_labels: all(figure, "text.x").map(label),
    y_labels: all(figure, "text.y").map(label),
    runs: all(figure, ".plot > g").map(run),
  });
  const row = (element) => [
    element.cells[0].textContent,
    {
      values: all(element, "td").map((cell) => cell.textContent),
      is_marked: getComputedStyle(element).backgroundColor !== "rgba(0, 0, 0, 0)",
    },
  ];
  return {
    title: document.title,
    text: document.body.innerText,
    legend: all(document, ".legend .key").map((key) => key.textContent),
    plots: all(document, "figure").map(plot),
    settings: Object.fromEntries(all(document, ".settings tbody tr").map(row)),
    tags: [...new Set(all(document, "*").map((element) => element.localName))],
    attributes: [...new Set(all(document, "*").flatMap((element) => element.getAttributeNames()))],
    overflows: document.documentElement.scrollWidth > window.innerWidth,
  };
})();
