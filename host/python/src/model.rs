//! Language models: loading, generation and logits.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use opdock::{DType, TensorType};
use opdock_models::{
    Checkpoint, Context, ContextOptions, Entry, Event, Generator, Hub, Message, Sampling, Tokenizer,
};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMapping, PyString};

use crate::convert::{Named, record};
use crate::error::{Result, invalid, raised};
use crate::gate::{Gate, Reporter, Watch};
use crate::lock;
use crate::tensor::Tensor;
use crate::workspace::Workspace;

/// Opens a model with any adapter, after downloading whatever the cache lacks.
pub(crate) fn open(
    name: &Path,
    lora: Option<&Path>,
    gate: &Gate,
    reporter: &Reporter,
) -> Result<opdock_models::Model> {
    let hub = Hub::from_env().with_canceller(gate.canceller.clone());
    let path = hub.resolve(name, &mut |progress| {
        reporter.tell("download", progress.done, progress.total, progress.file);
    })?;
    let model = opdock_models::Model::new(Checkpoint::open(path)?)?;
    Ok(lora.into_iter().try_fold(model, opdock_models::Model::with_adapter)?)
}

/// A model without `stream`.
#[pyclass(module = "opdock._native", frozen, subclass)]
pub(crate) struct Model {
    engine: Mutex<Engine>,
    /// Or why there is none.
    tokenizer: Result<Arc<Tokenizer>, String>,
    gate: Arc<Gate>,
    /// The architecture's name in GGUF, such as `"llama"`.
    #[pyo3(get)]
    architecture: &'static str,
    /// The most tokens that a prompt and its reply may have together.
    #[pyo3(get)]
    context: usize,
    /// The number of logits for one token.
    #[pyo3(get)]
    vocabulary: usize,
}

enum Engine {
    Text(Box<Generator>),
    /// Of a model with no tokenizer.
    Logits(Box<Context>),
}

impl Engine {
    fn context(&mut self) -> &mut Context {
        match self {
            Self::Text(generator) => generator.context(),
            Self::Logits(context) => context,
        }
    }
}

enum Prompt<'py> {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Vec<Named<'py>>),
}

impl<'py> FromPyObject<'_, 'py> for Prompt<'py> {
    type Error = PyErr;

    fn extract(prompt: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if prompt.is_instance_of::<PyString>() {
            prompt.extract().map(Self::Text)
        } else if prompt.is_instance_of::<PyBytes>() {
            Err(PyTypeError::new_err("a prompt is a str, messages or token ids, not bytes"))
        } else if prompt.get_item(0).is_ok_and(|first| first.cast::<PyMapping>().is_ok()) {
            crate::convert::list(&prompt).map(Self::Chat)
        } else {
            crate::convert::list(&prompt).map(Self::Tokens)
        }
    }
}

impl Model {
    fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_deref().map_err(|why| raised::FileError::new_err(why.clone()).into())
    }

    /// The tokens, and the conversation if they are one. `asks` makes text a user's message, if the
    /// model has a template for that.
    fn tokens(&self, py: Python, prompt: Prompt, asks: bool) -> Result<(Vec<u32>, Vec<Message>)> {
        let tokenizer = self.tokenizer()?;
        let messages = match prompt {
            Prompt::Tokens(tokens) => return Ok((tokens, Vec::new())),
            Prompt::Text(text) if asks && tokenizer.has_chat_template() => {
                vec![Message::new("user", text)]
            }
            Prompt::Text(text) => return Ok((py.detach(|| tokenizer.encode(&text))?, Vec::new())),
            Prompt::Chat(turns) => turns.into_iter().map(message).collect::<Result<_>>()?,
        };
        Ok((py.detach(|| tokenizer.encode_chat(&messages))?, messages))
    }
}

fn message(fields: Named) -> Result<Message> {
    let mut extra = serde_json::Map::new();
    for (key, value) in fields.0 {
        let json: String = value.py().import("json")?.call_method1("dumps", (value,))?.extract()?;
        let json =
            serde_json::from_str(&json).map_err(|why| invalid!("a message's {key:?}: {why}"));
        extra.insert(key, json?);
    }
    let mut text = |key| match extra.shift_remove(key) {
        Some(serde_json::Value::String(text)) => Ok(text),
        // As in a turn that only calls tools.
        Some(serde_json::Value::Null) if key == "content" => Ok(String::new()),
        _ => Err(invalid!("a message needs text under {key:?}")),
    };
    let mut message = Message::new(text("role")?, text("content")?);
    message.extra = extra;
    Ok(message)
}

#[pymethods]
impl Model {
    #[new]
    #[pyo3(signature = (
        name=opdock_models::DEFAULT_MODEL.into(), *, workspace=None, lora=None, context=None,
        kv_types=None, batch=512, progress=None, cancel=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python,
        name: PathBuf,
        workspace: Option<Workspace>,
        lora: Option<PathBuf>,
        context: Option<usize>,
        kv_types: Option<(String, String)>,
        batch: usize,
        progress: Option<Py<PyAny>>,
        cancel: Option<Py<PyAny>>,
    ) -> Result<Self> {
        let Workspace { inner: workspace, gate } = Workspace::or_default(py, workspace)?;
        let top_k = Sampling::default().top_k;
        let mut options = ContextOptions::default().with_batch(batch).with_top_k(top_k);
        options.length = context;
        if let Some((keys, values)) = kv_types {
            options.kv_types = [keys.parse()?, values.parse()?];
        }
        gate.watched(py, &Watch { progress, cancel }, |reporter| {
            let model = open(&name, lora.as_deref(), &gate, reporter)?;
            let tokenizer = Tokenizer::load(model.checkpoint()).map(Arc::new);
            let mut context = model.context(workspace, options)?;
            context.prepare(1, |progress| reporter.prepared(progress))?;
            Ok(Self {
                architecture: model.architecture(),
                context: context.length(),
                vocabulary: context.vocabulary(),
                engine: Mutex::new(match &tokenizer {
                    Ok(tokenizer) => {
                        let sampling = Sampling::default();
                        Engine::Text(Generator::new(context, tokenizer.clone(), sampling).into())
                    }
                    Err(_) => Engine::Logits(context.into()),
                }),
                tokenizer: tokenizer.map_err(|error| error.to_string()),
                gate: gate.clone(),
            })
        })
    }

    /// The tokens of plain text, or of a conversation up to where the next reply begins.
    fn encode(&self, py: Python, prompt: Prompt) -> Result<Vec<u32>> {
        Ok(self.tokens(py, prompt, false)?.0)
    }

    /// The text of these tokens, without the special ones.
    fn decode(
        &self,
        #[pyo3(from_py_with = crate::convert::list)] tokens: Vec<u32>,
    ) -> Result<String> {
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            return Err(invalid!("token {token} is outside the vocabulary of {}", self.vocabulary));
        }
        Ok(self.tokenizer()?.decode(&tokens)?)
    }

    /// Replies to text, to a conversation or to tokens, feeding only what the cache lacks.
    ///
    /// Text is a user's message, unless it is `raw` or the model has no chat template. A temperature
    /// of 0 is greedy, and a `top_k` of 0 keeps all tokens. `cancel` gives the reply so far.
    #[pyo3(signature = (
        prompt, *, raw=false, max_tokens=512, temperature=0.0, top_k=40, top_p=0.95, seed=None,
        progress=None, cancel=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn generate<'py>(
        &self,
        py: Python<'py>,
        prompt: Prompt,
        raw: bool,
        max_tokens: usize,
        temperature: f32,
        top_k: usize,
        top_p: f32,
        seed: Option<u64>,
        progress: Option<Py<PyAny>>,
        cancel: Option<Py<PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let sampling =
            Sampling::default().with_temperature(temperature).with_top_k(top_k).with_top_p(top_p);
        sampling.check()?;
        let (prompt, messages) = self.tokens(py, prompt, !raw)?;
        let seed = seed.unwrap_or(fastrand::u64(..));
        let reply = self.gate.watched(py, &Watch { progress, cancel }, |reporter| {
            let Engine::Text(generator) = &mut *lock(&self.engine) else {
                unreachable!("a model with a tokenizer has a generator")
            };
            generator.set_sampling(sampling.with_seed(seed));
            generator.expect_another_turn(&messages);
            let mut drawn = 0;
            Ok(generator.generate(&prompt, max_tokens, |event| {
                tell(reporter, event, &mut drawn, max_tokens);
                let is_cancelled = self.gate.canceller.is_cancelled();
                if is_cancelled { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?)
        })?;
        let (prefill, decode) = (reply.prefill.per_second(), reply.decode.per_second());
        let fields =
            (reply.text, reply.reasoning, reply.tokens, reply.stop.name(), prefill, decode);
        Ok(record(py, "Reply", fields)?)
    }

    /// The logits after each of these tokens: f32 `[tokens, vocabulary]`. They replace the cache.
    #[pyo3(signature = (tokens, *, progress=None, cancel=None))]
    fn logits(
        &self,
        py: Python,
        #[pyo3(from_py_with = crate::convert::list)] tokens: Vec<u32>,
        progress: Option<Py<PyAny>>,
        cancel: Option<Py<PyAny>>,
    ) -> Result<Tensor> {
        let count = tokens.len();
        let entries = Vec::from_iter(tokens.iter().map(|&token| Entry::new(0, token)));
        self.gate.watched(py, &Watch { progress, cancel }, |reporter| {
            let mut engine = lock(&self.engine);
            let (context, row) = (engine.context(), self.vocabulary * size_of::<f32>());
            context.check_length(count)?;
            context.check_tokens(&tokens)?;
            context.truncate(0, 0)?;
            Tensor::filled(TensorType::new(DType::F32, [count, self.vocabulary]), |bytes| {
                let batch = context.batch();
                for (entries, rows) in entries.chunks(batch).zip(bytes.chunks_mut(batch * row)) {
                    context.prepare_batch(entries, |progress| reporter.prepared(progress))?;
                    rows.copy_from_slice(bytemuck::cast_slice(context.feed_batch(entries)?));
                    reporter.tell("prompt", context.tokens(0).len() as u64, Some(count as u64), "");
                }
                Ok(())
            })
        })
    }
}

fn tell(reporter: &Reporter, event: Event, drawn: &mut usize, max_tokens: usize) {
    let (stage, text) = match event {
        Event::Preparing(progress) => return reporter.prepared(progress),
        Event::Prompt { done, total } => {
            return reporter.tell("prompt", done as u64, Some(total as u64), "");
        }
        Event::Text(text) => ("reply", text),
        Event::Reasoning(text) => ("reasoning", text),
        _ => return,
    };
    *drawn = max_tokens.min(*drawn + 1);
    reporter.tell(stage, *drawn as u64, Some(max_tokens as u64), text);
}
