"use strict";
// Data reaches the page only through textContent and the src of an image.
const HEIGHT = 99;
const STOPS_PER_SECOND = 20;
const byId = (id) => document.getElementById(id);
const tracks = JSON.parse(byId("tracks").textContent);
const [player, chooser, scrubber, playButton] = ["player", "episode", "scrubber", "play"].map(byId);
const curves = player.querySelectorAll(".curve");
let track, timer = null;

// Each stop is one unit wide: a level line, or an upright one where it stands for several values.
function outline(curve) {
  return curve.lows.map((low, stop) => {
    if (low < 0) return "";
    const start = curve.lows[stop - 1] >= 0 ? "V" : `M${stop} `;
    return `${start}${HEIGHT - low}V${HEIGHT - (curve.highs ?? curve.lows)[stop]}h1`;
  }).join("");
}

function choose(index) {
  pause();
  track = tracks[index];
  chooser.selectedIndex = index;
  scrubber.max = track.steps.length - 1;
  byId("note").textContent = track.note;
  curves.forEach((element, n) => {
    element.querySelector(".soft").textContent = track.curves[n].range;
    element.querySelector("svg").setAttribute("viewBox", `0 0 ${track.steps.length} ${HEIGHT}`);
    element.querySelector("path").setAttribute("d", outline(track.curves[n]));
  });
  for (const button of document.querySelectorAll("[data-track]")) {
    button.closest("tr").classList.toggle("chosen", Number(button.dataset.track) === index);
  }
  seek(0);
}

function seek(wanted) {
  const last = track.steps.length - 1;
  const stop = Math.min(Math.max(wanted, 0), last);
  scrubber.value = stop;
  scrubber.setAttribute("aria-valuetext", track.steps[stop]);
  byId("step").textContent = `Step ${track.steps[stop]} of ${track.steps[last]}`;
  player.style.setProperty("--cursor", `${(100 * (stop + 0.5)) / (last + 1)}%`);
  curves.forEach((element, n) => {
    element.querySelector("b").textContent = track.curves[n].values[stop];
  });
  const kept = stop === last ? stop : stop - (stop % track.snapshotStride);
  player.querySelectorAll(".snapshot").forEach((figure, n) => {
    const value = track.snapshots[kept]?.[n] ?? null;
    figure.querySelector(".when").textContent = `${value === null ? "is unknown " : ""}at step ${track.steps[kept]}`;
    if (figure.matches(".text")) figure.querySelector(".words").textContent = value;
    else showPictures(figure.querySelector(".pictures"), value ?? []);
  });
}

function showPictures(holder, sources) {
  while (holder.children.length < sources.length) holder.append(Object.assign(new Image(), { alt: "Frame" }));
  [...holder.children].forEach((image, n) => {
    image.style.visibility = sources[n] ? "" : "hidden";
    if (sources[n]) image.src = sources[n];
  });
}

function pause() {
  clearInterval(timer);
  timer = null;
  playButton.textContent = "Play";
}

function play() {
  if (scrubber.value === scrubber.max) seek(0);
  playButton.textContent = "Pause";
  timer = setInterval(() => {
    seek(scrubber.valueAsNumber + 1);
    if (scrubber.value === scrubber.max) pause();
  }, 1000 / STOPS_PER_SECOND);
}

// Unknown and empty cells come last in either direction.
function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = byId("episodes").tBodies[0];
  const isNumber = heading.matches(".number");
  const compare = isNumber ? (a, b) => (a > b) - (a < b) : new Intl.Collator("en", { numeric: true }).compare;
  const entries = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    const key = isNumber ? Number(cell.dataset.value.replace("inf", "Infinity")) : cell.textContent;
    return { row, key, isBlank: key === "" || Number.isNaN(key) };
  });
  entries.sort((a, b) => a.isBlank - b.isBlank || sign * compare(a.key, b.key));
  body.append(...entries.map((entry) => entry.row));
  body.closest(".listing").scrollTop = 0;
}

chooser.addEventListener("change", () => choose(chooser.selectedIndex));
scrubber.addEventListener("input", () => {
  pause();
  seek(scrubber.valueAsNumber);
});
playButton.addEventListener("click", () => (timer === null ? play() : pause()));
for (const plot of player.querySelectorAll(".plot")) {
  const follow = (event) => {
    const box = plot.getBoundingClientRect();
    pause();
    seek(Math.floor(((event.clientX - box.left) / box.width) * track.steps.length));
  };
  plot.addEventListener("click", follow);
  plot.addEventListener("pointermove", (event) => event.buttons === 1 && follow(event));
}
byId("episodes")?.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.track) {
    choose(Number(button.dataset.track));
    chooser.scrollIntoView({ block: "nearest" });
  } else if (button) sortBy(button.closest("th"));
});
choose(0);
