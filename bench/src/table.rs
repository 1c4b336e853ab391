//! A Markdown table of measurements and their goals.

use std::fmt::{self, Display, Formatter};

#[derive(Clone, Copy)]
pub struct Figure {
    pub value: f64,
    /// Each unit that it may be shown in, with its size, the smallest first.
    units: &'static [(f64, &'static str)],
}

impl Figure {
    pub fn seconds(value: f64) -> Self {
        Self { value, units: &[(1e-6, " µs"), (1e-3, " ms"), (1.0, " s")] }
    }

    pub fn bytes(value: f64) -> Self {
        Self { value, units: &[(1e3, " kB"), (1e6, " MB")] }
    }

    pub fn rate(value: f64) -> Self {
        Self { value, units: &[(1.0, "/s")] }
    }

    pub fn count(value: f64) -> Self {
        Self { value, units: &[(1.0, "")] }
    }

    /// The speed at which `bytes` moved in this time.
    pub fn speed_of(self, bytes: u64) -> Self {
        Self { value: bytes as f64 / self.value, units: &[(1e6, " MB/s")] }
    }

    fn with_value(self, value: f64) -> Self {
        Self { value, ..self }
    }
}

impl Display for Figure {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let fitting = self.units.iter().rfind(|(size, _)| self.value.abs() >= *size);
        let (size, unit) = fitting.unwrap_or(&self.units[0]);
        let value = self.value / size;
        let decimals = match value.abs() {
            _ if value.fract() == 0.0 => 0,
            ..10.0 => 2,
            ..100.0 => 1,
            _ => 0,
        };
        write!(f, "{value:.decimals$}{unit}")
    }
}

/// What a figure should be. Absolute amounts are in seconds or bytes.
#[derive(Clone, Copy)]
pub enum Goal {
    None,
    /// At most this many times the other's.
    AtMost(f64),
    /// At least this many times the other's.
    AtLeast(f64),
    /// A time this many times shorter than the other's.
    Faster(f64),
    /// Less than this much above the other's.
    Adds(f64),
    Under(f64),
    Reaches(f64),
}

#[derive(Default)]
pub struct Table {
    rows: Vec<[String; 6]>,
    notes: Vec<String>,
}

impl Table {
    /// Adds a row that compares Ravelin's figure with the named figure `other`.
    pub fn compare(
        &mut self,
        label: impl Display,
        ravelin_figure: Figure,
        other: (&str, Figure),
        goal: Goal,
    ) {
        self.add(label, ravelin_figure, Some(other), goal);
    }

    /// Adds a figure that has nothing to be compared with.
    pub fn add_figure(&mut self, label: impl Display, ravelin_figure: Figure, goal: Goal) {
        self.add(label, ravelin_figure, None, goal);
    }

    pub fn note(&mut self, note: impl Display) {
        self.notes.push(note.to_string());
    }

    fn add(
        &mut self,
        label: impl Display,
        ravelin_figure: Figure,
        other: Option<(&str, Figure)>,
        goal: Goal,
    ) {
        let other_value = other.map_or(f64::NAN, |other| other.1.value);
        let ratio = ravelin_figure.value / other_value;
        let added = ravelin_figure.value - other_value;
        let comparison = match goal {
            _ if other.is_none() => String::new(),
            Goal::Faster(_) => format!("{:.2}x faster", 1.0 / ratio),
            Goal::Adds(_) => format!("{ratio:.2}x, adds {}", ravelin_figure.with_value(added)),
            _ => format!("{ratio:.2}x"),
        };
        let (goal_text, met) = match goal {
            Goal::None => (String::new(), None),
            Goal::AtMost(max_ratio) => (format!("at most {max_ratio}x"), Some(ratio <= max_ratio)),
            Goal::AtLeast(min_ratio) => {
                (format!("at least {min_ratio}x"), Some(ratio >= min_ratio))
            }
            Goal::Faster(min_ratio) => {
                (format!("{min_ratio}x faster"), Some(1.0 / ratio >= min_ratio))
            }
            Goal::Adds(limit) => {
                (format!("adds under {}", ravelin_figure.with_value(limit)), Some(added < limit))
            }
            Goal::Under(limit) => (
                format!("under {}", ravelin_figure.with_value(limit)),
                Some(ravelin_figure.value < limit),
            ),
            Goal::Reaches(minimum) => (
                format!("at least {}", ravelin_figure.with_value(minimum)),
                Some(ravelin_figure.value >= minimum),
            ),
        };
        let other = other.map(|(name, figure)| format!("{name}: {figure}")).unwrap_or_default();
        let met = met.map_or("", |met| if met { "yes" } else { "**no**" });
        self.rows.push([
            label.to_string(),
            ravelin_figure.to_string(),
            other,
            comparison,
            goal_text,
            met.into(),
        ]);
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "| Work | Ravelin | Against | Ratio | Goal | Met |\n|---|---|---|---|---|---|")?;
        self.rows.iter().try_for_each(|row| write!(f, "\n| {} |", row.join(" | ")))?;
        self.notes.iter().try_for_each(|note| write!(f, "\n\n{note}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_goal_is_compared_in_the_correct_direction() {
        for (goal, cells) in [
            (Goal::Faster(2.5), "2.00x faster | 2.5x faster | **no**"),
            (Goal::Faster(2.0), "2.00x faster | 2x faster | yes"),
            (Goal::AtMost(0.6), "0.50x | at most 0.6x | yes"),
            (Goal::AtLeast(0.6), "0.50x | at least 0.6x | **no**"),
            (Goal::Adds(5e-4), "0.50x, adds -1.25 ms | adds under 500 µs | yes"),
            (Goal::Under(1e-3), "0.50x | under 1 ms | **no**"),
            (Goal::Reaches(1e-3), "0.50x | at least 1 ms | yes"),
        ] {
            let mut table = Table::default();
            table.compare("run", Figure::seconds(1.25e-3), ("peer", Figure::seconds(2.5e-3)), goal);
            let row = format!("| run | 1.25 ms | peer: 2.50 ms | {cells} |");
            assert_eq!(table.to_string().lines().last().unwrap(), row);
        }
    }
}
