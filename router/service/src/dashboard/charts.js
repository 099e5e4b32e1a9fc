
// Rates over time, from the service's samples of its running totals.

const series = [
  { color: "hit", title: "Hit rate", part: "cached_tokens", all: "prompt_tokens" },
  { color: "accuracy", title: "Accuracy", part: "exact_predictions", all: "compared_requests" },
];

/** Oldest first, ending with the totals as of now. */
const samplesOf = (status) => [...status.timeline, { ...status.traffic, age_s: 0 }];

/** Each point covers the last few samples, more of them as the timeline grows. A value is null without traffic. */
function ratePoints(samples) {
  const width = Math.max(2, Math.ceil(samples.length / 30));
  return samples.slice(1).map((sample, index) => {
    const before = samples[Math.max(0, index + 1 - width)];
    const values = series.map(({ part, all }) => ratio(sample[part] - before[part], sample[all] - before[all]));
    return { age: sample.age_s, values };
  });
}

function requestRate(samples) {
  const before = samples[Math.max(0, samples.length - 8)];
  return ratio(samples.at(-1).requests - before.requests, before.age_s);
}

/** `pointerX` is where the pointer is over the chart, or null. */
function drawRates(status, pointerX) {
  const chart = byId("rates");
  const points = ratePoints(samplesOf(status));
  const [left, right, top, bottom] = [40, chart.clientWidth - 14, 8, chart.clientHeight - 20];
  const minutes = [1, 2, 5, 10, 15, 30].find((choice) => choice * 60 >= (points[0]?.age ?? 0)) ?? 30;
  const x = (age) => right - Math.min(age / (minutes * 60), 1) * (right - left);
  const y = (share) => bottom - share * (bottom - top);

  const shapes = [];
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    shapes.push(shape("line", { x1: left, x2: right, y1: y(share), y2: y(share) }));
    shapes.push(shape("text", { x: left - 6, y: y(share) + 4, "text-anchor": "end" }, percent(share, 0)));
  }
  const ticks = minutes < 5 ? 4 : 5;
  for (let tick = 0; tick <= ticks; tick++) {
    const age = (minutes * 60 * tick) / ticks;
    const label = tick === 0 ? "now" : `\u2212${minutes < 5 ? `${age} s` : `${age / 60} min`}`;
    shapes.push(shape("text", { x: x(age), y: bottom + 16, "text-anchor": "middle" }, label));
  }
  series.forEach(({ color }, which) => {
    const steps = points.map(({ age, values }, index) => {
      if (values[which] === null) return "";
      const place = `${x(age).toFixed(1)} ${y(values[which]).toFixed(1)}`;
      return (points[index - 1]?.values[which] ?? null) === null ? `M${place}h0` : `L${place}`;
    });
    shapes.push(shape("path", { color, d: steps.join("") }));
  });
  if (points.every(({ values }) => values[0] === null)) {
    shapes.push(shape("text", { x: (left + right) / 2, y: y(0.6), "text-anchor": "middle" }, "No requests yet"));
  }

  let shown = points.at(-1);
  if (pointerX !== null && shown) {
    const distance = (point) => Math.abs(x(point.age) - pointerX);
    shown = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    shapes.push(shape("line", { class: "cursor", x1: x(shown.age), x2: x(shown.age), y1: top, y2: bottom }));
  }
  chart.replaceChildren(...shapes);
  const titleOf = ({ color, title }) => (color === "hit" && status.traffic.hit_rate_is_predicted ? "Predicted hit rate" : title);
  byId("rates-legend").replaceChildren(
    muted(shown?.age > 0 ? `${span(shown.age)} ago` : "now"),
    ...series.map((line, which) => key(line.color, `${titleOf(line)} ${percent(shown?.values[which] ?? null)}`)),
  );
}
