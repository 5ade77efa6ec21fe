//! Charges a template for the bytes that it reads and makes, before it does so.
//!
//! minijinja's fuel counts instructions, but one instruction can double a string or walk a list of
//! any length. `rewrite` has each such instruction pass its operands through [`Meter::admit`].

use std::sync::atomic::{AtomicUsize, Ordering};

use minijinja::value::{Value, ValueKind};
use minijinja::{Error, ErrorKind};

/// What a value counts as beyond its text: about its size in a list.
const VALUE_BYTES: usize = 32;
/// Printing, comparing and dropping a value all recurse.
const MAX_NESTING: usize = 32;

/// Ops that do not look inside their first operand, unless it is text, and make nothing new.
#[rustfmt::skip]
pub(super) const SHALLOW: [&str; 22] = [
    "[]", "for", "length", "count", "first", "last", "default", "d", "attr", "get", "defined",
    "undefined", "none", "is string", "mapping", "iterable", "sequence", "number", "boolean",
    "true", "false", "sameas",
];

pub(super) struct Meter {
    /// The most that one instruction's operands may hold.
    largest: usize,
    left: AtomicUsize,
}

impl Meter {
    pub(super) fn new(largest: usize, work: usize) -> Self {
        Self { largest, left: AtomicUsize::new(work) }
    }

    /// Charges for `op` over these operands. An op is a filter, a test or a method, by its name.
    pub(super) fn admit(&self, op: &str, operands: &[Value]) -> Result<(), Error> {
        let skipped =
            SHALLOW.contains(&op) && operands.first().is_some_and(|x| x.as_str().is_none());
        let mut size = 0;
        for operand in &operands[usize::from(skipped)..] {
            self.weigh(operand, 0, &mut size)?;
        }
        // A loop over a mapping starts by listing its keys.
        let keys = operands.first().filter(|x| op == "for" && x.kind() == ValueKind::Map);
        self.charge(size + keys.and_then(Value::len).unwrap_or(0))?;
        self.charge(self.growth(op, operands)?)
    }

    /// The same value, in plain lists and mappings. A lazy one would repeat its work at each use,
    /// and a namespace that could hold a namespace could hold itself.
    pub(super) fn settle(&self, value: Value) -> Result<Value, Error> {
        if matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
            self.charge(self.size(&value)?)?;
        }
        plain(value)
    }

    pub(super) fn size(&self, value: &Value) -> Result<usize, Error> {
        let mut size = 0;
        self.weigh(value, 0, &mut size).map(|()| size)
    }

    fn charge(&self, bytes: usize) -> Result<(), Error> {
        let left = self.left.load(Ordering::Relaxed).checked_sub(bytes);
        self.left.store(left.unwrap_or(0), Ordering::Relaxed);
        left.map(drop).ok_or_else(|| refusal("it handles too much text".into()))
    }

    fn weigh(&self, value: &Value, depth: usize, size: &mut usize) -> Result<(), Error> {
        *size += VALUE_BYTES + value.as_str().map_or(0, str::len);
        if *size > self.largest {
            return Err(refusal(format!("it makes a value of more than {} bytes", self.largest)));
        }
        if depth > MAX_NESTING {
            return Err(refusal(format!("it nests values more than {MAX_NESTING} deep")));
        }
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => {
                value.try_iter()?.try_for_each(|item| self.weigh(&item, depth + 1, size))
            }
            ValueKind::Map => pairs(value).try_for_each(|(key, item)| {
                self.weigh(&key, depth + 1, size)?;
                self.weigh(&item, depth + 1, size)
            }),
            _ => Ok(()),
        }
    }

    fn repeated(&self, value: &Value, times: usize) -> Result<usize, Error> {
        let once = value.as_str().map_or_else(|| self.size(value), |text| Ok(text.len()))?;
        Ok(once.saturating_mul(times))
    }

    /// A bound on the work of the ops that do more than a small multiple of their operands' size.
    fn growth(&self, op: &str, operands: &[Value]) -> Result<usize, Error> {
        let [first, rest @ ..] = operands else { return Ok(0) };
        let count = || rest.iter().map(largest_integer).max().unwrap_or(0);
        let others = || rest.iter().map(|x| self.size(x)).sum::<Result<usize, _>>();
        let text = |x: &Value| x.as_str().map_or_else(|| x.to_string(), str::to_owned);
        let items = |x: &Value| x.try_iter().map_or(0, Iterator::count);
        Ok(match (op, rest) {
            ("*", [second]) => match (first.is_number(), second.is_number()) {
                (false, _) => self.repeated(first, count())?,
                (_, false) => self.repeated(second, largest_integer(first))?,
                _ => 0,
            },
            ("replace", [old, new, ..]) => {
                text(first).matches(&text(old)).count() * text(new).len()
            }
            // The filter takes the items first, and the method takes them second.
            ("join", [second, ..]) => {
                let glued = |list, glue: &Value| items(list) * glue.as_str().map_or(0, str::len);
                match first.as_str() {
                    Some(_) => glued(first, second).max(glued(second, first)),
                    None => items(first) * others()?,
                }
            }
            ("strip" | "lstrip" | "rstrip" | "trim" | "startswith" | "endswith", [set, ..]) => {
                text(first).len() * text(set).len() / VALUE_BYTES
            }
            (
                "select" | "reject" | "selectattr" | "rejectattr" | "groupby" | "sort" | "unique",
                _,
            ) => items(first) * others()?,
            ("indent", _) => (text(first).lines().count() + 1).saturating_mul(count().max(4)),
            ("batch" | "slice", _) => others()?.saturating_mul(count()),
            // Any number in the pattern may be a width, and any field may repeat any argument.
            ("format", _) => {
                let pattern = text(first);
                let numbers =
                    pattern.split(|c: char| !c.is_ascii_digit()).filter(|x| !x.is_empty());
                let fields = pattern.matches(['%', '{']).count() * others()?;
                numbers.map(|x| x.parse().unwrap_or(usize::MAX)).fold(fields, usize::saturating_add)
            }
            ("map", [filter, arguments @ ..]) if filter.as_str().is_some() => {
                let filter = text(filter).replace(|c: char| c.is_ascii_whitespace(), "");
                for item in first.try_iter()? {
                    self.admit(&filter, &[&[item], arguments].concat())?;
                }
                0
            }
            ("map", _) => items(first) * others()?,
            _ => 0,
        })
    }
}

/// The value as a count, or the largest among named arguments.
fn largest_integer(value: &Value) -> usize {
    let named = pairs(value).filter_map(|(_, item)| item.as_usize()).max();
    value.as_usize().or(named).unwrap_or(0)
}

fn pairs(value: &Value) -> impl Iterator<Item = (Value, Value)> {
    let mapping = value.as_object().filter(|_| value.kind() == ValueKind::Map);
    mapping.and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

fn plain(value: Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.map(plain).collect(),
        ValueKind::Map => {
            pairs(&value).map(|(key, item)| Ok((plain(key)?, plain(item)?))).collect()
        }
        _ => Ok(value),
    }
}

fn refusal(cause: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause)
}
