//! Times and rates as people read them: three digits and a unit.

/// Such as `12.3 µs`.
pub fn time(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    let (scale, unit) =
        units.into_iter().find(|(scale, _)| seconds.abs() >= *scale).unwrap_or((1e-9, "ns"));
    format!("{} {unit}", digits(seconds / scale))
}

/// A rate in billions a second, without its unit: for GB/s and GFLOP/s.
pub fn giga(per_second: f64) -> String {
    digits(per_second / 1e9)
}

/// Such as `1 copy` or `3 copies`.
pub fn count(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn digits(number: f64) -> String {
    let decimals = match number.abs() {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        0.1.. => 2,
        _ => 3,
    };
    format!("{number:.decimals$}")
}
