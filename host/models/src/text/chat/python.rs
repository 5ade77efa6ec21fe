//! Python's meaning for the ops where minijinja gives another result, or none.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};

/// `value[start:stop:step]`. minijinja misplaces the ends of a slice that steps backwards.
pub(super) fn slice(
    value: &Value,
    start: Option<i64>,
    stop: Option<i64>,
    step: Option<i64>,
) -> Result<Value, Error> {
    let invalid = |cause: String| Err(Error::new(ErrorKind::InvalidOperation, cause));
    let step = step.unwrap_or(1);
    if step == 0 {
        return invalid("a slice cannot step by 0".into());
    }
    let places = |len| places(len, [start, stop], step);
    match (value.as_str(), value.kind()) {
        (Some(text), _) => {
            let characters = Vec::from_iter(text.chars());
            Ok(String::from_iter(places(characters.len()).map(|place| characters[place])).into())
        }
        (_, ValueKind::Seq | ValueKind::Iterable | ValueKind::Undefined | ValueKind::None) => {
            let items = Vec::from_iter(value.try_iter()?);
            Ok(places(items.len()).map(|place| items[place].clone()).collect())
        }
        (_, kind) => invalid(format!("a value of type {kind} cannot be sliced")),
    }
}

fn places(len: usize, [start, stop]: [Option<i64>; 2], step: i64) -> impl Iterator<Item = usize> {
    let (len, sign) = (len as i64, step.signum());
    let (first, past) = if step > 0 { (0, len) } else { (len - 1, -1) };
    let inside = |end: i64| {
        let place = if end < 0 { end + len } else { end };
        place.clamp(first.min(past), first.max(past))
    };
    let (start, stop) = (start.map_or(first, inside), stop.map_or(past, inside));
    let distances = (0..(stop - start) * sign).step_by(step.unsigned_abs() as usize);
    distances.map(move |distance| (start + sign * distance) as usize)
}

/// The methods of strings, lists and mappings. minijinja's `count('')` never returns.
pub(super) fn method(
    state: &State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    if let (Some(text), "count") = (value.as_str(), name) {
        let (part,): (&str,) = from_args(arguments)?;
        return Ok(text.matches(part).count().into());
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)
}
