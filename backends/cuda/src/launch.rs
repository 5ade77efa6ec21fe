//! What a kernel is: launches of CUDA sources, with their parameters and the memory that they touch.
//!
//! These are plain values, so that choosing a kernel needs no device. Each parameter is added with
//! its name, which yields both its bytes and its declaration: the two sides cannot disagree. The
//! sources' side of the convention is shaders/cuda/include/common.cuh.

use std::fmt::{Display, Write};
use std::ops::Range;

pub use opdock_sdk::require;
use opdock_sdk::{BufferId, DType, Node, Refusal, Result, Role, Tensor};

use crate::compiler::Program;
use crate::driver::boxes::{Boxes, MAP_BYTES};
use crate::driver::stream::Grid;
use crate::{ALIGNMENT, pack};

/// A node's kernel, or why there is none.
pub type Selection = Result<Kernel, Refusal>;

/// The launches that compute a node or a fused group. They take effect in order.
#[derive(Default)]
pub struct Kernel {
    pub launches: Vec<Launch>,
    pub scratch_bytes: usize,
}

impl Kernel {
    /// Reserves aligned memory, with undefined contents, for this kernel alone.
    pub fn scratch(&mut self, bytes: usize) -> Span {
        let start = self.scratch_bytes;
        self.scratch_bytes += bytes.next_multiple_of(ALIGNMENT);
        Span { memory: Memory::Scratch, bytes: start..start + bytes }
    }

    pub fn push(&mut self, launch: Launch) {
        self.launches.push(launch);
    }

    /// Refuses a kernel with a count that is too large for its source or for a grid.
    pub fn checked(self) -> Selection {
        let fits = |Launch { grid, fields, .. }: &Launch| {
            !fields.overflows && grid.blocks[0] < 1 << 31 && grid.blocks[1] < 1 << 16
        };
        match self.launches.iter().all(fits) {
            true => Ok(self),
            false => Err(Refusal::because("an extent is past the kernel's 31 bits")),
        }
    }

    /// The first time that any launch reads or writes this storage.
    pub fn first_access(&self, storage: u32) -> Option<&Access> {
        let mut accesses = self.launches.iter().flat_map(|launch| &launch.fields.accesses);
        accesses.find(|access| matches!(access.span.memory, Memory::Tensor { storage: s, .. } if s == storage))
    }
}

impl From<Launch> for Kernel {
    fn from(launch: Launch) -> Self {
        Self::from_iter([launch])
    }
}

impl FromIterator<Launch> for Kernel {
    fn from_iter<I: IntoIterator<Item = Launch>>(launches: I) -> Self {
        Self { launches: launches.into_iter().collect(), scratch_bytes: 0 }
    }
}

/// What the offsets of a [`Span`] count from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Tensor {
        buffer: BufferId,
        storage: u32,
    },
    /// The kernel's scratch.
    Scratch,
    /// Words that are one launch's own. They are zero at first, and it must leave a counter so.
    Counters,
}

/// A run of bytes on the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub memory: Memory,
    pub bytes: Range<usize>,
}

impl From<&Tensor> for Span {
    fn from(tensor: &Tensor) -> Self {
        let bytes = match tensor.layout {
            pack::TILES => tensor.offset..tensor.offset + pack::packed_bytes(tensor),
            _ => tensor.byte_range(),
        };
        Self { memory: Memory::Tensor { buffer: tensor.buffer, storage: tensor.storage }, bytes }
    }
}

impl From<&Span> for Span {
    fn from(span: &Span) -> Self {
        span.clone()
    }
}

/// The `View` of common.cuh.
#[derive(Clone, Default)]
pub struct View {
    contents: Option<(Span, DType)>,
    settled: bool,
    strides: [usize; 4],
}

impl View {
    pub fn new(span: impl Into<Span>, dtype: DType, strides: &[usize]) -> Self {
        Self { contents: Some((span.into(), dtype)), ..Self::default() }.with_strides(strides)
    }

    /// The same memory, seen through these strides. Those that are left out are 0.
    pub fn with_strides(self, strides: &[usize]) -> Self {
        Self {
            strides: std::array::from_fn(|axis| strides.get(axis).copied().unwrap_or(0)),
            ..self
        }
    }

    /// Whether its start, and its strides but that along a row, are multiples of `bytes`.
    pub fn is_aligned(&self, bytes: usize) -> bool {
        let start = self.contents.as_ref().map_or(0, |(span, _)| span.bytes.start);
        [start, self.strides[0], self.strides[1]].iter().all(|place| place.is_multiple_of(bytes))
    }
}

impl From<&Tensor> for View {
    /// Its first four axes; one of a single step has the stride 0.
    fn from(tensor: &Tensor) -> Self {
        let settled = matches!(tensor.role, Role::Input | Role::Constant);
        Self {
            settled,
            ..Self::new(tensor, tensor.dtype, &tensor.broadcast_strides(&tensor.shape))
        }
    }
}

impl From<Option<&Tensor>> for View {
    fn from(tensor: Option<&Tensor>) -> Self {
        tensor.map(Self::from).unwrap_or_default()
    }
}

/// A parameter that is the address of a span.
#[derive(Clone)]
pub struct Access {
    pub span: Span,
    pub writes: bool,
    /// Where in [`Fields::bytes`] the address goes.
    pub at: usize,
    form: Form,
}

/// What a parameter makes of its address.
#[derive(Clone, Copy)]
enum Form {
    Plain,
    /// A [`View`] that is settled unless a kernel that may still be running writes it.
    Early,
    Map(Boxes),
}

/// A C struct: its declaration and its value.
#[derive(Clone, Default)]
pub struct Fields {
    declaration: String,
    pub bytes: Vec<u8>,
    pub accesses: Vec<Access>,
    overflows: bool,
}

impl Fields {
    fn align(&mut self, alignment: usize) {
        self.bytes.resize(self.bytes.len().next_multiple_of(alignment), 0);
    }

    fn append<const N: usize>(&mut self, value: [u8; N]) {
        self.align(N);
        self.bytes.extend(value);
    }

    fn append_uint(&mut self, value: usize) {
        self.overflows |= value >= 1 << 31;
        self.append((value as u32).to_le_bytes());
    }

    fn append_address(&mut self, span: Option<Span>, writes: bool) {
        self.append([0; 8]);
        let at = self.bytes.len() - 8;
        self.accesses.extend(span.map(|span| Access { span, writes, at, form: Form::Plain }));
    }

    fn append_view(&mut self, View { contents, settled, strides }: View, writes: bool) {
        const ABSENT: u32 = 255;
        let (span, dtype) = contents.unzip();
        self.append_address(span, writes);
        self.append(dtype.map_or(ABSENT, DType::code).to_le_bytes());
        self.append(u32::from(settled).to_le_bytes());
        strides.into_iter().for_each(|stride| self.append(stride.to_le_bytes()));
    }

    fn append_struct(&mut self, inner: Self) {
        self.align(8);
        let start = self.bytes.len();
        self.accesses.extend(
            inner.accesses.into_iter().map(|access| Access { at: start + access.at, ..access }),
        );
        self.bytes.extend(inner.bytes);
        self.overflows |= inner.overflows;
        self.align(8);
    }
}

/// Appends named parameters.
pub trait Params: Sized {
    fn fields(&mut self) -> &mut Fields;

    fn declare(mut self, declaration: impl Display, append: impl FnOnce(&mut Fields)) -> Self {
        let fields = self.fields();
        let _ = write!(fields.declaration, "{declaration}; ");
        append(fields);
        self
    }

    /// A `u32`. The node is refused if the value is past 31 bits, which leaves sources some slack.
    fn uint(self, name: &str, value: impl Into<usize>) -> Self {
        let value = value.into();
        self.declare(format_args!("u32 {name}"), |fields| fields.append_uint(value))
    }

    fn uints(self, name: &str, values: &[usize]) -> Self {
        self.declare(format_args!("u32 {name}[{}]", values.len()), |fields| {
            values.iter().for_each(|&value| fields.append_uint(value));
        })
    }

    /// A `u64`.
    fn size(self, name: &str, value: usize) -> Self {
        self.declare(format_args!("u64 {name}"), |fields| fields.append(value.to_le_bytes()))
    }

    fn sizes(self, name: &str, values: &[usize]) -> Self {
        self.declare(format_args!("u64 {name}[{}]", values.len()), |fields| {
            values.iter().for_each(|value| fields.append(value.to_le_bytes()));
        })
    }

    fn float(self, name: &str, value: f32) -> Self {
        self.declare(format_args!("float {name}"), |fields| fields.append(value.to_le_bytes()))
    }

    fn double(self, name: &str, value: f64) -> Self {
        self.declare(format_args!("double {name}"), |fields| fields.append(value.to_le_bytes()))
    }

    /// The address of memory that the source only reads, or null.
    fn read_optional(self, name: &str, span: Option<impl Into<Span>>) -> Self {
        self.declare(format_args!("const char* {name}"), |fields| {
            fields.append_address(span.map(Into::into), false)
        })
    }

    /// The address of memory that the source writes and may read, or null.
    fn write_optional(self, name: &str, span: Option<impl Into<Span>>) -> Self {
        self.declare(format_args!("char* {name}"), |fields| {
            fields.append_address(span.map(Into::into), true)
        })
    }

    fn read(self, name: &str, span: impl Into<Span>) -> Self {
        self.read_optional(name, Some(span))
    }

    fn write(self, name: &str, span: impl Into<Span>) -> Self {
        self.write_optional(name, Some(span))
    }

    fn view(self, name: &str, view: impl Into<View>) -> Self {
        self.declare(format_args!("View {name}"), |fields| fields.append_view(view.into(), false))
    }

    /// A view that the source reads before `await_inputs` wherever the schedule allows it.
    fn early_view(self, name: &str, view: impl Into<View>) -> Self {
        self.declare(format_args!("View {name}"), |fields| {
            let known = fields.accesses.len();
            fields.append_view(view.into(), false);
            fields.accesses[known..].iter_mut().for_each(|access| access.form = Form::Early);
        })
    }

    fn written_view(self, name: &str, view: impl Into<View>) -> Self {
        self.declare(format_args!("View {name}"), |fields| fields.append_view(view.into(), true))
    }

    fn nested(self, name: &str, inner: Fields) -> Self {
        let declaration = format!("struct alignas(8) {{ {}}} {name}", inner.declaration);
        self.declare(declaration, |fields| fields.append_struct(inner))
    }

    /// An array of `len` structs with the same fields: those of `items`, which may not be empty,
    /// and then zeros.
    fn array(self, name: &str, len: usize, items: Vec<Fields>) -> Self {
        let declaration = format!("struct alignas(8) {{ {}}} {name}[{len}]", items[0].declaration);
        let padding = (len - items.len()) * items[0].bytes.len().next_multiple_of(8);
        self.declare(declaration, |fields| {
            items.into_iter().for_each(|item| fields.append_struct(item));
            fields.bytes.resize(fields.bytes.len() + padding, 0);
        })
    }
}

impl Params for Fields {
    fn fields(&mut self) -> &mut Fields {
        self
    }
}

/// One run of a source over a grid.
#[derive(Clone)]
pub struct Launch {
    program: Program,
    pub grid: Grid,
    pub fields: Fields,
    /// Arithmetic operations, where they are many more than the bytes touched.
    pub operations: usize,
    /// The nodes that it may report a bad index for; if none, the group's first.
    pub blamed: Vec<String>,
}

impl Params for Launch {
    fn fields(&mut self) -> &mut Fields {
        &mut self.fields
    }
}

impl Launch {
    /// `file` is a path in shaders/cuda, less the extension. No blocks at all is fine.
    pub fn new(file: &'static str, blocks: usize, threads: usize) -> Self {
        Self {
            program: Program { file, defines: String::new(), needs_cache: false },
            grid: Grid { blocks: [blocks, 1], threads, shared_bytes: 0 },
            fields: Fields::default(),
            operations: 0,
            blamed: Vec::new(),
        }
    }

    /// At least `count` threads.
    pub fn over(file: &'static str, count: usize) -> Self {
        const THREADS: usize = 256;
        Self::new(file, count.div_ceil(THREADS), THREADS).constant("BOUNDS", THREADS)
    }

    /// Sets the grid's second axis.
    pub fn times(mut self, count: usize) -> Self {
        self.grid.blocks[1] = count;
        self
    }

    /// Gives each block dynamic shared memory.
    pub fn shared(mut self, bytes: usize) -> Self {
        self.grid.shared_bytes = bytes;
        self
    }

    /// Says that it lives on the first-level cache, which shares its memory with blocks.
    pub fn needs_cache(mut self) -> Self {
        self.program.needs_cache = true;
        self
    }

    /// The tensor map of a matrix that the source only reads.
    pub fn boxes(self, name: &str, matrix: &Tensor, boxes: Boxes) -> Self {
        self.declare(format_args!("alignas({MAP_BYTES}) char {name}[{MAP_BYTES}]"), |fields| {
            let at = (HEADER_BYTES + fields.bytes.len()).next_multiple_of(MAP_BYTES) - HEADER_BYTES;
            fields.bytes.resize(at + MAP_BYTES, 0);
            let (span, form) = (matrix.into(), Form::Map(boxes));
            fields.accesses.push(Access { span, writes: false, at, form });
        })
    }

    /// Defines a macro. Each new combination costs a compilation.
    pub fn constant(mut self, name: &str, value: impl Display) -> Self {
        let _ = writeln!(self.program.defines, "#define {name} {value}");
        self
    }

    /// Defines a macro as the name of a dtype.
    pub fn dtype(self, name: &str, dtype: DType) -> Self {
        self.constant(name, dtype.name().to_ascii_uppercase())
    }

    /// Says how much arithmetic it does, so that the time between polls can be bounded.
    pub fn operations(self, operations: usize) -> Self {
        Self { operations, ..self }
    }

    /// Adds a node whose indices it checks.
    pub fn blames(mut self, node: &Node) -> Self {
        self.blamed.push(node.to_string());
        self
    }

    pub fn is_empty(&self) -> bool {
        self.grid.blocks.contains(&0)
    }

    pub fn program(&self) -> Program {
        let defines =
            format!("{}#define PARAMS {}\n", self.program.defines, self.fields.declaration);
        Program { defines, ..self.program }
    }

    /// The `Params` of common.cuh. `base` gives the address that a span counts from, and `is_settled`
    /// says whether all writes to some addresses have ended when the launch starts.
    pub fn argument(
        &self,
        header: Header,
        base: impl Fn(Memory) -> u64,
        is_settled: impl Fn(Range<u64>) -> bool,
    ) -> Result<Vec<u8>> {
        /// Where `settled` lies in a `View`.
        const SETTLED_AT: usize = 12;
        let mut fields = self.fields.bytes.clone();
        for Access { span, at, form, .. } in &self.fields.accesses {
            let (address, field) =
                (base(span.memory) + span.bytes.start as u64, &mut fields[*at..]);
            field[..8].copy_from_slice(&address.to_le_bytes());
            match form {
                Form::Plain => {}
                Form::Early => {
                    field[SETTLED_AT] |=
                        u8::from(is_settled(address..address + span.bytes.len() as u64));
                }
                Form::Map(boxes) => {
                    field.iter_mut().zip(boxes.map(address)?).for_each(|(to, byte)| *to = byte);
                }
            }
        }
        // C pads a struct to the alignment of its fields.
        fields.resize((HEADER_BYTES + fields.len()).next_multiple_of(MAP_BYTES) - HEADER_BYTES, 0);
        let Header { error_word, culprit, order } = header;
        Ok([&error_word.to_le_bytes()[..], &culprit.to_le_bytes(), &order.to_le_bytes(), &fields]
            .concat())
    }
}

const HEADER_BYTES: usize = size_of::<Header>();

/// The parameters that every source starts with.
#[derive(Clone, Copy, Default)]
pub struct Header {
    pub error_word: u64,
    pub culprit: u32,
    pub order: u32,
}
