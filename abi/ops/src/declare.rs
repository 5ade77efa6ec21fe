//! The macro behind `catalog.rs`.
//!
//! An entry reads
//!
//! ```text
//! /// meaning
//! Variant name (inputs ; optional inputs) {required attributes ; attribute: type = default}
//!     updates [input -> result] => shape rule;
//! ```
//!
//! Unary and binary ops are families: they share inputs, a shape rule and a variant of `Op`.

use crate::OpError;

pub(crate) fn required<T>(input: Option<Option<T>>, name: &str) -> Result<T, OpError> {
    input.flatten().ok_or_else(|| OpError::new(format!("the input `{name}` is missing")))
}

macro_rules! schema {
    ($family:expr, $name:ident, $($doc:literal)*, ($($input:ident)* ; $($optional:ident)*)
     {$($attr:ident: $type:ty,)* ; $($extra:ident: $extra_type:ty = $default:expr,)*}
     [$($from:literal -> $to:literal)*]) => {
        Schema {
            name: stringify!($name),
            family: $family,
            meaning: concat!($($doc),*).trim_ascii(),
            inputs: &[
                $(InputSchema { name: stringify!($input), optional: false },)*
                $(InputSchema { name: stringify!($optional), optional: true },)*
            ],
            attrs: &[
                $(AttrSchema {
                    name: stringify!($attr),
                    kind: <$type>::KIND,
                    required: true,
                    default: || None,
                },)*
                $(AttrSchema {
                    name: stringify!($extra),
                    kind: <$extra_type>::KIND,
                    required: false,
                    default: || <$extra_type>::write(&$default),
                },)*
            ],
            updates: &[$(Update { input: $from, result: $to }),*],
        }
    };
}
pub(crate) use schema;

macro_rules! declare {
    (
        unary {$(
            $(#[doc = $u_doc:literal])* $U:ident $u:ident
            $({$($u_attr:ident: $u_type:ty),* $(; $u_extra:ident: $u_extra_type:ty = $u_default:expr)?})?;
        )*}
        binary {$(
            $(#[doc = $b_doc:literal])* $B:ident $b:ident ($left:ident, $right:ident);
        )*}
        $($family:ident {$(
            $(#[doc = $doc:literal])* $Op:ident $op:ident
            ($($input:ident),* $(; $($optional:ident),*)?)
            {$($attr:ident: $type:ty),* $(; $($extra:ident: $extra_type:ty = $default:expr),*)?}
            $(updates [$($from:literal -> $to:literal),*])?
            => $rule:expr;
        )*})*
    ) => {
        /// A function of one float, applied to each value.
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[allow(missing_docs)]
        #[non_exhaustive]
        pub enum Unary {
            $($(#[doc = $u_doc])* $U $({ $($u_attr: $u_type,)* $($u_extra: $u_extra_type)? })?,)*
        }

        /// A function of two floats, applied with NumPy's broadcasting.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Binary {
            $($(#[doc = $b_doc])* $B,)*
        }

        /// An op with its attributes, and a `T` for each input.
        ///
        /// A variant never gains a field, nor an attribute's enum a choice. A node that uses a later
        /// one is a new variant, so a plugin that is built again refuses it, and cannot misread it.
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs)]
        #[non_exhaustive]
        pub enum Op<T> {
            /// One of the [`Unary`] family.
            Unary { f: Unary, x: T },
            /// One of the [`Binary`] family.
            Binary { f: Binary, a: T, b: T },
            $($($(#[doc = $doc])* $Op {
                $($input: T,)* $($($optional: Option<T>,)*)?
                $($attr: $type,)* $($($extra: $extra_type,)*)?
            },)*)*
        }

        /// Positions in [`SCHEMAS`].
        enum Index { $($U,)* $($B,)* $($($Op,)*)* }

        /// Every op's declaration, in the manual's order.
        pub static SCHEMAS: &[Schema] = &[
            $(schema!("unary", $u, $($u_doc)*, (x;)
                {$($($u_attr: $u_type,)*)? ; $($($u_extra: $u_extra_type = $u_default,)?)?} []),)*
            $(schema!("binary", $b, $($b_doc)*, ($left $right;) {;} []),)*
            $($(schema!(stringify!($family), $op, $($doc)*, ($($input)* ; $($($optional)*)?)
                {$($attr: $type,)* ; $($($extra: $extra_type = $default,)*)?}
                [$($($from -> $to)*)?]),)*)*
        ];

        #[allow(unused_variables)]
        impl<T> Op<T> {
            /// Reads a node. Optional inputs are `None`, or absent at the end.
            pub fn parse(
                name: &str,
                inputs: impl IntoIterator<Item = Option<T>, IntoIter: ExactSizeIterator>,
                attrs: &Attrs,
            ) -> Result<Self, OpError> {
                let mut inputs = inputs.into_iter();
                let count = inputs.len();
                let admit = |index: Index| SCHEMAS[index as usize].admit(count, attrs);
                Ok(match name {
                    $(stringify!($u) => {
                        admit(Index::$U)?;
                        let f = Unary::$U $({
                            $($u_attr: attrs.take(stringify!($u_attr), None)?,)*
                            $($u_extra: attrs.take(stringify!($u_extra), Some($u_default))?)?
                        })?;
                        Self::Unary { f, x: required(inputs.next(), "x")? }
                    })*
                    $(stringify!($b) => {
                        admit(Index::$B)?;
                        let a = required(inputs.next(), stringify!($left))?;
                        let b = required(inputs.next(), stringify!($right))?;
                        Self::Binary { f: Binary::$B, a, b }
                    })*
                    $($(stringify!($op) => {
                        admit(Index::$Op)?;
                        Self::$Op {
                            $($input: required(inputs.next(), stringify!($input))?,)*
                            $($($optional: inputs.next().flatten(),)*)?
                            $($attr: attrs.take(stringify!($attr), None)?,)*
                            $($($extra: attrs.take(stringify!($extra), Some($default))?,)*)?
                        }
                    })*)*
                    _ => return Err(Schema::find(name).expect_err("every op has an arm")),
                })
            }

            /// The op's declaration.
            pub fn schema(&self) -> &'static Schema {
                let index = match self {
                    $(Self::Unary { f: Unary::$U { .. }, .. } => Index::$U,)*
                    $(Self::Binary { f: Binary::$B, .. } => Index::$B,)*
                    $($(Self::$Op { .. } => Index::$Op,)*)*
                };
                &SCHEMAS[index as usize]
            }

            /// One entry for each declared input.
            pub fn inputs(&self) -> Vec<Option<&T>> {
                match self {
                    Self::Unary { x, .. } => vec![Some(x)],
                    Self::Binary { a, b, .. } => vec![Some(a), Some(b)],
                    $($(Self::$Op { $($input,)* $($($optional,)*)? .. } => {
                        vec![$(Some($input),)* $($($optional.as_ref(),)*)?]
                    })*)*
                }
            }

            /// The attributes that are not at their defaults.
            pub fn attrs(&self) -> Attrs {
                let mut attrs = Attrs::new();
                match self {
                    $(Self::Unary { f: Unary::$U $({ $($u_attr,)* $($u_extra)? })?, .. } => {$(
                        $(attrs.put(stringify!($u_attr), $u_attr, None);)*
                        $(attrs.put(stringify!($u_extra), $u_extra, Some($u_default));)?
                    )?})*
                    Self::Binary { .. } => {}
                    $($(Self::$Op { $($attr,)* $($($extra,)*)? .. } => {
                        $(attrs.put(stringify!($attr), $attr, None);)*
                        $($(attrs.put(stringify!($extra), $extra, Some($default));)*)?
                    })*)*
                }
                attrs
            }
        }

        #[allow(unused_variables)]
        impl Op<&TensorType> {
            /// Validates the op against its inputs' types, and gives the types of its results.
            pub fn infer(&self) -> Result<Vec<TensorType>, OpError> {
                let results = match self.clone() {
                    Self::Unary { x, .. } => rules::unary(x),
                    Self::Binary { a, b, .. } => rules::binary(a, b),
                    $($(Self::$Op {
                        $($input,)* $($($optional,)*)? $($attr,)* $($($extra,)*)?
                    } => $rule,)*)*
                }?;
                results.iter().try_for_each(TensorType::validate)?;
                Ok(results)
            }
        }

        /// Expands, in the `impl` of a graph builder, to a method for each op. A method takes the
        /// op's inputs and required attributes, and passes an [`Op`] to `self.op`. `Value`, `Result`
        /// and this crate's types must be in scope.
        #[doc(hidden)]
        #[macro_export]
        macro_rules! builder_methods {
            () => {
                $($(#[doc = $u_doc])*
                pub fn $u(&mut self, x: Value $($(, $u_attr: $u_type)*)?) -> Result<Value> {
                    let f = Unary::$U $({ $($u_attr,)* $($u_extra: $u_default)? })?;
                    self.op(Op::Unary { f, x })
                })*

                $($(#[doc = $b_doc])*
                pub fn $b(&mut self, $left: Value, $right: Value) -> Result<Value> {
                    self.op(Op::Binary { f: Binary::$B, a: $left, b: $right })
                })*

                $($($(#[doc = $doc])*
                #[allow(clippy::too_many_arguments)]
                pub fn $op(
                    &mut self,
                    $($input: Value,)* $($($optional: Option<Value>,)*)? $($attr: $type,)*
                ) -> Result<Value> {
                    self.op(Op::$Op {
                        $($input,)* $($($optional,)*)? $($attr,)* $($($extra: $default,)*)?
                    })
                })*)*
            };
        }
    };
}
pub(crate) use declare;
