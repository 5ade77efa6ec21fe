//! Writes GGUF files, sound or faulty, and makes a tiny seeded model that needs no download.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use opdock_models::Checkpoint;

/// A metadata value: its GGUF type id and its bytes.
#[derive(Clone)]
pub struct Value(pub u32, pub Vec<u8>);

macro_rules! numbers {
    ($($type:ty = $id:literal),*) => {$(
        impl From<$type> for Value {
            fn from(number: $type) -> Self {
                Self($id, number.to_le_bytes().to_vec())
            }
        }
    )*};
}

numbers!(u8 = 0, u16 = 2, u32 = 4, i32 = 5, f32 = 6, u64 = 10, i64 = 11);

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self(7, vec![flag.into()])
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self(8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat())
    }
}

impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(elements: I) -> Self {
        let elements: Vec<Self> = elements.into_iter().map(Into::into).collect();
        let mut bytes = elements.first().map_or(0, |first| first.0).to_le_bytes().to_vec();
        bytes.extend((elements.len() as u64).to_le_bytes());
        bytes.extend(elements.into_iter().flat_map(|element| element.1));
        Self(9, bytes)
    }
}

/// A tensor as it is stored.
#[derive(Clone)]
pub struct Tensor {
    /// Its GGUF type id.
    pub code: u32,
    /// Its extents, in NumPy's order.
    pub shape: Vec<usize>,
    /// Its data.
    pub bytes: Vec<u8>,
}

impl Tensor {
    /// An f32 tensor.
    pub fn f32(shape: &[usize], values: &[f32]) -> Self {
        Self { code: 0, shape: shape.to_vec(), bytes: bytemuck::cast_slice(values).to_vec() }
    }
}

/// The contents of a GGUF file.
#[derive(Clone, Default)]
pub struct Gguf {
    /// The metadata.
    pub keys: BTreeMap<String, Value>,
    /// The tensors.
    pub tensors: BTreeMap<String, Tensor>,
}

impl Gguf {
    /// The tensors of a file, and its settings that are text or numbers.
    pub fn read(path: &Path) -> Self {
        let file = Checkpoint::open(path).expect("a sound file");
        let keys = file.metadata().iter().filter_map(|(key, value)| {
            let number = || value.as_f64().map(|number| Value::from(number as f32));
            Some((key.clone(), value.as_str().map(Value::from).or_else(number)?))
        });
        let tensors = file.tensors().iter().map(|(name, stored)| {
            let (code, shape) = (stored.dtype.code(), stored.shape.clone());
            (name.clone(), Tensor { code, shape, bytes: stored.bytes().to_vec() })
        });
        Self { keys: keys.collect(), tensors: tensors.collect() }
    }

    /// The same file, with one key added or replaced.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.keys.insert(key.to_owned(), value.into());
        self
    }

    /// The same file, with a vocabulary of the 256 bytes, `ab`, and these special tokens.
    pub fn with_special_tokens(self, special: &[&str]) -> Self {
        let bytes: Vec<_> = (0..=255).map(|byte| byte_token(byte).to_string()).collect();
        let plain = bytes.iter().map(String::as_str).chain(["ab"]);
        let kinds = plain.clone().map(|_| 1).chain(special.iter().map(|_| 3));
        self.with("tokenizer.ggml.tokens", Value::from_iter(plain.chain(special.iter().copied())))
            .with("tokenizer.ggml.token_type", Value::from_iter(kinds))
    }

    /// The same file, without this key or tensor.
    pub fn without(mut self, name: &str) -> Self {
        assert!(
            self.keys.remove(name).is_some() || self.tensors.remove(name).is_some(),
            "there is no {name}"
        );
        self
    }

    /// The file's bytes, in version 3.
    pub fn bytes(&self) -> Vec<u8> {
        let alignment = self
            .keys
            .get("general.alignment")
            .map_or(32, |value| bytemuck::pod_read_unaligned::<u32>(&value.1));
        let padded = |len: usize| len.next_multiple_of(alignment.max(1) as usize);
        let mut file = b"GGUF\x03\0\0\0".to_vec();
        file.extend(
            [self.tensors.len(), self.keys.len()]
                .iter()
                .flat_map(|&count| (count as u64).to_le_bytes()),
        );
        for (key, Value(kind, bytes)) in &self.keys {
            file.extend([&Value::from(key.as_str()).1[..], &kind.to_le_bytes(), bytes].concat());
        }
        let mut offset = 0;
        for (name, tensor) in &self.tensors {
            file.extend(Value::from(name.as_str()).1);
            file.extend((tensor.shape.len() as u32).to_le_bytes());
            file.extend(
                tensor.shape.iter().rev().flat_map(|&extent| (extent as u64).to_le_bytes()),
            );
            file.extend(tensor.code.to_le_bytes());
            file.extend((offset as u64).to_le_bytes());
            offset = padded(offset + tensor.bytes.len());
        }
        for tensor in self.tensors.values() {
            file.resize(padded(file.len()), 0);
            file.extend_from_slice(&tensor.bytes);
        }
        file
    }

    /// Writes the file, and gives its path.
    pub fn write(&self, folder: impl AsRef<Path>, name: &str) -> PathBuf {
        let path = folder.as_ref().join(name);
        std::fs::write(&path, self.bytes()).expect("the folder is writable");
        path
    }

    /// A two-layer Llama with seeded f32 weights and a context of 1,024. Its vocabulary is the 256
    /// bytes, `ab`, and the special tokens `<|im_start|>` and `<|im_end|>`.
    pub fn tiny_llama() -> Self {
        Self::llama(64, 4, 96)
    }

    /// As [`Self::tiny_llama`], with these sizes, and half as many key and value heads.
    pub fn llama(width: usize, heads: usize, hidden: usize) -> Self {
        const VOCABULARY: usize = 259;

        let template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}\
                        <|im_start|>assistant";
        let mut model = Self::default()
            .with("general.architecture", "llama")
            .with("llama.block_count", 2u32)
            .with("llama.context_length", 1024u32)
            .with("llama.embedding_length", width as u32)
            .with("llama.attention.head_count", heads as u32)
            .with("llama.attention.head_count_kv", heads as u32 / 2)
            .with("llama.attention.layer_norm_rms_epsilon", 1e-5f32)
            .with("llama.rope.freq_base", 10_000f32)
            .with("llama.rope.dimension_count", (width / heads) as u32)
            .with("tokenizer.ggml.model", "gpt2")
            .with("tokenizer.ggml.pre", "gpt-2")
            .with_special_tokens(&["<|im_start|>", "<|im_end|>"])
            .with("tokenizer.ggml.merges", Value::from_iter(["a b"]))
            .with("tokenizer.chat_template", template);

        let mut random = fastrand::Rng::with_seed(1);
        let mut add = |name: &str, shape: &[usize]| {
            let centre = if shape.len() == 1 { 1.0 } else { 0.0 };
            let values: Vec<_> =
                (0..shape.iter().product()).map(|_| centre + (random.f32() - 0.5) * 0.6).collect();
            model.tensors.insert(format!("{name}.weight"), Tensor::f32(shape, &values));
        };
        add("token_embd", &[VOCABULARY, width]);
        add("output", &[VOCABULARY, width]);
        add("output_norm", &[width]);
        for layer in 0..2 {
            for (part, shape) in [
                ("attn_norm", &[width][..]),
                ("attn_q", &[width, width]),
                ("attn_k", &[width / 2, width]),
                ("attn_v", &[width / 2, width]),
                ("attn_output", &[width, width]),
                ("ffn_norm", &[width]),
                ("ffn_gate", &[hidden, width]),
                ("ffn_up", &[hidden, width]),
                ("ffn_down", &[width, hidden]),
            ] {
                add(&format!("blk.{layer}.{part}"), shape);
            }
        }
        model
    }
}

/// The character that stands for a byte in a byte-level vocabulary: itself if it is visible in
/// Latin-1, else the next free one from U+0100.
fn byte_token(byte: u8) -> char {
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    let hidden_before = (0..byte).filter(|byte| !is_visible(byte)).count() as u32;
    if is_visible(&byte) {
        byte.into()
    } else {
        char::from_u32(0x100 + hidden_before).expect("below the surrogates")
    }
}
