//! Spawn times as bars, in SVG.

use crate::measure::Times;

const WIDTH: f64 = 760.0;
const LABELS: f64 = 250.0;
const LONGEST_BAR: f64 = 340.0;
const TOP: f64 = 58.0;
const ROW: f64 = 28.0;

/// Draws a bar for each `(name, times, is_ravelin)` in `bars`.
pub fn draw(bars: &[(&str, &Times, bool)]) -> String {
    let height = TOP + ROW * bars.len() as f64 + 8.0;
    let longest = bars.iter().map(|bar| bar.1.p99().value).fold(0.0, f64::max);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="24" font-size="15" font-weight="bold">Start to exit of /bin/true, 10 ms apart</text>
<text x="12" y="43" fill="#666">Solid: the median. Pale: the 99th percentile. Shorter is better.</text>
"##
    );
    for (row, (name, times, is_ravelin)) in bars.iter().enumerate() {
        let median = times.median();
        let p99 = times.p99();
        let [solid, pale] = [median, p99].map(|time| time.value / longest * LONGEST_BAR);
        let colour = if *is_ravelin { "#1f6feb" } else { "#6e7781" };
        let y = TOP + ROW * row as f64;
        svg += &format!(
            r#"<g transform="translate({LABELS} {y})">
<text x="-10" y="15" text-anchor="end">{name}</text>
<rect width="{pale:.1}" height="20" fill="{colour}" opacity="0.25"/>
<rect width="{solid:.1}" height="20" fill="{colour}"/>
<text x="{pale:.1}" dx="8" y="15">{median} (p99 {p99})</text>
</g>
"#
        );
    }
    svg + "</svg>\n"
}
