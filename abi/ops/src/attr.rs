//! Attributes: the named values that configure an op, and their typed forms.

use std::fmt;

use crate::DType;
use crate::error::{OpError, ensure};

/// An attribute's value, as it crosses the ABI.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Attr {
    /// A flag.
    Bool(bool),
    /// An integer. It is accepted wherever a float is.
    Int(i64),
    /// A real number.
    Float(f64),
    /// A dtype's name, or one of an attribute's choices.
    Text(String),
    /// A shape, axes, or a pair.
    Ints(Vec<i64>),
}

macro_rules! attr_from {
    ($($type:ty => |$value:ident| $attr:expr;)*) => {$(
        impl From<$type> for Attr {
            fn from($value: $type) -> Self {
                $attr
            }
        }
    )*};
}

attr_from! {
    bool => |value| Self::Bool(value);
    i32 => |value| Self::Int(value.into());
    i64 => |value| Self::Int(value);
    f32 => |value| Self::Float(value.into());
    f64 => |value| Self::Float(value);
    &str => |value| Self::Text(value.to_owned());
    DType => |value| value.name().into();
    Vec<i64> => |value| Self::Ints(value);
}

impl Attr {
    /// The kind of attribute that takes any such value.
    pub fn kind(&self) -> AttrKind {
        match self {
            Self::Bool(_) => AttrKind::Bool,
            Self::Int(_) => AttrKind::Int,
            Self::Float(_) => AttrKind::Float,
            Self::Text(_) => AttrKind::Text,
            Self::Ints(_) => AttrKind::Ints,
        }
    }
}

impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => value.fmt(f),
            Self::Text(value) => write!(f, "{value:?}"),
            Self::Ints(values) => write!(f, "{values:?}"),
        }
    }
}

/// A node's attributes, by name.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Attrs(Vec<(String, Attr)>);

impl Attrs {
    /// No attributes.
    pub fn new() -> Self {
        Self::default()
    }

    /// These attributes, with one more or one replaced.
    pub fn with(mut self, name: impl Into<String>, value: impl Into<Attr>) -> Self {
        let name = name.into();
        self.0.retain(|(other, _)| *other != name);
        self.0.push((name, value.into()));
        self
    }

    /// The value under `name`.
    pub fn get(&self, name: &str) -> Option<&Attr> {
        self.iter().find_map(|(other, value)| (other == name).then_some(value))
    }

    /// Each name and value.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Attr)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    pub(crate) fn take<A: AttrType>(&self, name: &str, default: Option<A>) -> Result<A, OpError> {
        let Some(value) = self.get(name) else {
            return default
                .ok_or_else(|| OpError::new(format!("the attribute `{name}` is required")));
        };
        A::read(value).map_err(|cause| OpError::new(format!("`{name}` is {value}: {cause}")))
    }

    /// Adds the value unless it is the default, which is never sent.
    pub(crate) fn put<A: AttrType>(&mut self, name: &str, value: &A, default: Option<A>) {
        if default.as_ref() != Some(value) {
            self.0.extend(value.write().map(|value| (name.to_owned(), value)));
        }
    }
}

impl<S: Into<String>> FromIterator<(S, Attr)> for Attrs {
    fn from_iter<I: IntoIterator<Item = (S, Attr)>>(pairs: I) -> Self {
        pairs.into_iter().fold(Self::new(), |attrs, (name, value)| attrs.with(name, value))
    }
}

/// What an attribute accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AttrKind {
    /// `true` or `false`.
    Bool,
    /// An integer.
    Int,
    /// Any number.
    Float,
    /// A list of integers.
    Ints,
    /// Two integers, `[h, w]`.
    Pair,
    /// Any text.
    Text,
    /// A dtype's name.
    DType,
    /// One of these words.
    Choice(&'static [&'static str]),
}

impl fmt::Display for AttrKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool => f.write_str("true or false"),
            Self::Int => f.write_str("an integer"),
            Self::Float => f.write_str("a number"),
            Self::Ints => f.write_str("a list of integers"),
            Self::Pair => f.write_str("two integers, [h, w]"),
            Self::Text => f.write_str("text"),
            Self::DType => f.write_str("a dtype"),
            Self::Choice(words) => write!(f, "\"{}\"", words.join("\" or \"")),
        }
    }
}

/// A Rust type that an attribute is declared with.
pub(crate) trait AttrType: Sized + PartialEq {
    const KIND: AttrKind;

    fn read(attr: &Attr) -> Result<Self, OpError>;

    /// `None` for a value that is expressed by leaving the attribute out.
    fn write(&self) -> Option<Attr>;
}

fn expected(kind: AttrKind) -> OpError {
    OpError::new(format!("expected {kind}"))
}

fn count(value: i64) -> Result<usize, OpError> {
    ensure!(value >= 0, "it may not be negative");
    ensure!(value <= 1 << 48, "the limit is 2^48");
    Ok(value as usize)
}

fn signed(value: usize) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

macro_rules! attr_types {
    ($($type:ty: $kind:ident { $($pattern:pat => $read:expr),* } |$value:ident| $write:expr;)*) => {$(
        impl AttrType for $type {
            const KIND: AttrKind = AttrKind::$kind;

            fn read(attr: &Attr) -> Result<Self, OpError> {
                match attr {
                    $($pattern => $read,)*
                    _ => Err(expected(Self::KIND)),
                }
            }

            fn write(&self) -> Option<Attr> {
                let $value = self;
                Some($write.into())
            }
        }
    )*};
}

attr_types! {
    bool: Bool { Attr::Bool(flag) => Ok(*flag) } |flag| *flag;
    i64: Int { Attr::Int(n) => Ok(*n) } |n| *n;
    usize: Int { Attr::Int(n) => count(*n) } |n| signed(*n);
    f32: Float { Attr::Float(x) => Ok(*x as f32), Attr::Int(n) => Ok(*n as f32) } |x| *x;
    f64: Float { Attr::Float(x) => Ok(*x), Attr::Int(n) => Ok(*n as f64) } |x| *x;
    DType: DType { Attr::Text(name) => name.parse() } |dtype| *dtype;
    Vec<i64>: Ints { Attr::Ints(list) => Ok(list.clone()) } |list| list.clone();
    Vec<usize>: Ints { Attr::Ints(list) => list.iter().copied().map(count).collect() }
        |list| list.iter().copied().map(signed).collect::<Vec<_>>();
    [usize; 2]: Pair {
        Attr::Ints(list) => match list[..] {
            [h, w] => Ok([count(h)?, count(w)?]),
            _ => Err(expected(AttrKind::Pair)),
        }
    } |pair| pair.map(signed).to_vec();
}

impl<A: AttrType> AttrType for Option<A> {
    const KIND: AttrKind = A::KIND;

    fn read(attr: &Attr) -> Result<Self, OpError> {
        A::read(attr).map(Some)
    }

    fn write(&self) -> Option<Attr> {
        self.as_ref()?.write()
    }
}

macro_rules! choices {
    ($($(#[$doc:meta])* $type:ident { $($(#[$choice_doc:meta])* $choice:ident $word:literal,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $type {
            $($(#[$choice_doc])* $choice,)*
        }

        impl AttrType for $type {
            const KIND: AttrKind = AttrKind::Choice(&[$($word),*]);

            fn read(attr: &Attr) -> Result<Self, OpError> {
                match attr {
                    $(Attr::Text(word) if word.eq_ignore_ascii_case($word) => Ok(Self::$choice),)*
                    _ => Err(expected(Self::KIND)),
                }
            }

            fn write(&self) -> Option<Attr> {
                Some(match self { $(Self::$choice => $word.into()),* })
            }
        }
    )*};
}

choices! {
    /// Which values `rope` rotates together.
    RopePairs {
        /// 2i with 2i + 1.
        Adjacent "adjacent",
        /// i with i + dims/2.
        Halves "halves",
    }
    /// How `pool_2d` reduces a window.
    PoolMode {
        /// The largest value; padding is ignored.
        Max "max",
        /// The mean; padding counts as zeros.
        Avg "avg",
    }
    /// How `upscale` samples its input.
    UpscaleMode {
        /// The pixel at floor(index · scale).
        Nearest "nearest",
        /// Linear in both axes, between pixel centres.
        Bilinear "bilinear",
    }
}
