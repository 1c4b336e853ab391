//! Parsers for sizes, durations and CPU counts.

use std::time::Duration;

/// Splits `1.5 GiB` into its number and its unit, in lower case.
fn split_quantity(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let end = text
        .find(|character: char| !character.is_ascii_digit() && character != '.')
        .unwrap_or(text.len());
    let number = text[..end].parse().ok().filter(|number| *number > 0.0)?;
    Some((number, text[end..].trim_start().to_ascii_lowercase()))
}

/// Parses a size in bytes. `512M`, `512 MB` and `512 MiB` all count in powers of 1024.
///
/// ```
/// assert_eq!(ravelin_policy::units::size("512 MiB"), Ok(512 << 20));
/// ```
pub fn size(text: &str) -> Result<u64, String> {
    let bytes = split_quantity(text).and_then(|(number, unit)| {
        let power = match unit.as_str() {
            "" | "b" => 0,
            "k" | "kb" | "ki" | "kib" => 1,
            "m" | "mb" | "mi" | "mib" => 2,
            "g" | "gb" | "gi" | "gib" => 3,
            "t" | "tb" | "ti" | "tib" => 4,
            _ => return None,
        };
        Some(number * 1024_f64.powi(power)).filter(|bytes| *bytes < 2_f64.powi(62))
    });
    match bytes {
        Some(bytes) if bytes >= f64::from(1 << 20) => Ok(bytes as u64),
        Some(_) => Err(format!("{text:?} is under 1 MiB: write the unit, as in 512M")),
        None => Err(format!("{text:?} is not a size: write it as in 512M or 2 GiB")),
    }
}

/// Parses a time such as `30s`, `500 ms`, `5m` or `2h`. A bare number counts seconds.
///
/// ```
/// assert_eq!(ravelin_policy::units::duration("1.5m").unwrap().as_secs(), 90);
/// ```
pub fn duration(text: &str) -> Result<Duration, String> {
    let time = split_quantity(text).and_then(|(number, unit)| {
        let seconds = match unit.as_str() {
            "ms" => 0.001,
            "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86400.0,
            _ => return None,
        };
        Duration::try_from_secs_f64(number * seconds).ok()
    });
    time.ok_or_else(|| format!("{text:?} is not a time: write it as in 30s, 5m or 2h"))
}

/// Parses a number of CPUs, such as `1.5`, as thousandths of a CPU.
///
/// ```
/// assert_eq!(ravelin_policy::units::millicpus("1.5"), Ok(1500));
/// ```
pub fn millicpus(text: &str) -> Result<u32, String> {
    match split_quantity(text) {
        Some((cpus, unit)) if unit.is_empty() && (0.01..=65536.0).contains(&cpus) => {
            Ok((cpus * 1000.0).round() as u32)
        }
        _ => Err(format!("{text:?} is not a number of CPUs: write 0.01 or more, as in 1.5")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_sizes_parse_equal() {
        for text in ["512M", "512m", "512 MiB", " 512MB ", "512Mi", "0.5G", "536870912"] {
            assert_eq!(size(text), Ok(512 << 20), "{text}");
        }
    }

    #[test]
    fn malformed_quantities_are_rejected() {
        for text in ["", "M", "-1G", "0", "512", "1,5G", "1e9", "12 parsecs", "99999999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
        for text in ["", "0", "-3s", "1h30m", "soon"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert!(millicpus("0.001").is_err());
    }
}
