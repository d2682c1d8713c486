const data = JSON.parse(document.getElementById("data").textContent);
const [bands, rows, columns] = data.shape;
const [LEFT, RIGHT, TOP, BOTTOM] = [62, 500, 10, 210];

function getRange(values) {
  const finite = values.filter(Number.isFinite);
  const [low, high] = finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 1];
  return [low, high > low ? high : low + (Math.abs(low) || 1)];
}

function computeTicks([low, high]) {
  const decade = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = [1, 2, 5, 10].map((n) => n * decade).find((size) => size >= (high - low) / 5);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

function drawChart(svg, series, isLogarithmic) {
  const addElement = (name, attributes, text = "") => {
    const element = svg.appendChild(document.createElementNS(svg.namespaceURI, name));
    Object.entries(attributes).forEach((pair) => element.setAttribute(...pair));
    element.textContent = text;
  };
  const lines = Object.entries(series).map(([name, y]) => [name, isLogarithmic ? y.map(Math.log10) : y]);
  const [xs, ys] = [getRange(data.axis), getRange(lines.flatMap(([, y]) => y))];
  const toX = (x) => LEFT + ((x - xs[0]) / (xs[1] - xs[0])) * (RIGHT - LEFT);
  const toY = (y) => BOTTOM - ((y - ys[0]) / (ys[1] - ys[0])) * (BOTTOM - TOP);
  svg.replaceChildren();
  for (const tick of computeTicks(ys)) {
    const label = isLogarithmic ? (10 ** tick).toPrecision(2) : tick.toPrecision(6);
    addElement("path", { class: "grid", d: `M${LEFT},${toY(tick)}H${RIGHT}` });
    addElement("text", { x: LEFT - 6, y: toY(tick) + 4, "text-anchor": "end" }, Number(label));
  }
  for (const tick of computeTicks(xs)) {
    addElement("text", { x: toX(tick), y: BOTTOM + 18, "text-anchor": "middle" }, Number(tick.toPrecision(6)));
  }
  addElement("text", { x: (LEFT + RIGHT) / 2, y: BOTTOM + 36, "text-anchor": "middle" }, data.axisName);
  for (const [name, y] of lines) {
    const step = (value, band) => {
      const point = `${toX(data.axis[band])},${toY(value)}`;
      return !Number.isFinite(value) ? "" : Number.isFinite(y[band - 1]) ? `L${point}` : `M${point}h0`;
    };
    addElement("path", { class: name, d: y.map(step).join("") });
  }
}

async function inflate(text) {
  const packed = new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
  const stream = packed.stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

const inflated = inflate(data.samples);
const inflatedErrors = data.errors && inflate(data.errors);

function decodeSample(bytes, cube, band, pixel) {
  const index = (cube * bands + band) * rows * columns + pixel;
  const count = bytes[index] + 256 * bytes[index + bytes.length / 2];
  return count === data.nodata ? NaN : data.lowest[band] + count * data.steps[band];
}

function computeDisplayRange(values) {
  const ordered = values.filter(Number.isFinite).sort();
  return getRange([0.01, 0.99].map((fraction) => ordered[Math.floor(fraction * ordered.length)]));
}

function renderImage(values, [low, high]) {
  const canvas = Object.assign(document.createElement("canvas"), { width: columns, height: rows });
  const image = new ImageData(columns, rows);
  values.forEach((value, pixel) => {
    const gray = (255 * (value - low)) / (high - low);
    image.data.set(Number.isNaN(value) ? [70, 40, 90, 255] : [gray, gray, gray, 255], 4 * pixel);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas.toDataURL();
}

async function showBand(view, band) {
  const bytes = await inflated;
  const [before, after] = [0, 1].map((cube) =>
    new Float64Array(rows * columns).map((_, pixel) => decodeSample(bytes, cube, band, pixel)));
  const removed = before.map((value, pixel) => value - after[pixel]);
  const [range, limit] = [computeDisplayRange(before), Math.max(...computeDisplayRange(removed).map(Math.abs))];
  const sources = [renderImage(before, range), renderImage(after, range), renderImage(removed, [-limit, limit])];
  view.querySelectorAll("img").forEach((image, index) => (image.src = sources[index]));
}

async function showPixel(row, column) {
  const bytes = await inflated;
  const decodeSpectrum = (cube) => data.lowest.map((_, band) => decodeSample(bytes, cube, band, row * columns + column));
  const [after, codes] = [decodeSpectrum(1), await inflatedErrors];
  const computeBound = (sigmas) =>
    after.map((value, band) => {
      const code = codes[(band * rows + row) * columns + column];
      return code ? value + sigmas * data.noise[band] * 2 ** ((code - 128) / data.errorStepsPerOctave) : NaN;
    });
  const interval = codes ? { lower: computeBound(-1.96), upper: computeBound(1.96) } : {};
  drawChart(document.getElementById("spectrum"), { before: decodeSpectrum(0), ...interval, after });
  document.getElementById("position").textContent = `row ${row + data.corner[0]}, column ${column + data.corner[1]}`;
  document.body.style.setProperty("--row", `${(100 * (row + 0.5)) / rows}%`);
  document.body.style.setProperty("--column", `${(100 * (column + 0.5)) / columns}%`);
}

const views = document.querySelectorAll(".view");
document.querySelector("select").onchange = ({ target }) => {
  // The last view shows any band that has no pictures of its own.
  const selected = Math.min(target.selectedIndex, views.length - 1);
  views.forEach((view, index) => (view.hidden = index !== selected));
  if (selected === views.length - 1) showBand(views[selected], Number(target.selectedOptions[0].dataset.band));
};
for (const view of views) {
  view.oninput = (event) => view.style.setProperty("--at", `${event.target.value}%`);
}
for (const image of document.querySelectorAll(".image")) {
  image.onclick = (event) => {
    const box = image.getBoundingClientRect();
    const toIndex = (fraction, count) => Math.max(0, Math.min(count - 1, Math.floor(fraction * count)));
    showPixel(toIndex((event.clientY - box.top) / box.height, rows), toIndex((event.clientX - box.left) / box.width, columns));
  };
}
drawChart(document.getElementById("noise"), { before: data.noise, after: data.errorLeft }, true);
showPixel(rows >> 1, columns >> 1);
