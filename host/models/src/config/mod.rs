//! A model's hyperparameters, read from GGUF metadata or from config.json into one form.

mod activation;
mod layers;
mod rope;

use opdock::ops::RopePairs;

pub(crate) use self::activation::Activation;
pub(crate) use self::layers::{DeltaNet, Pattern, Window};
pub(crate) use self::rope::Rope;
use crate::arch::Architecture;
use crate::error::{Error, InFile, Result};
use crate::files::limits::check_count;
use crate::files::{Checkpoint, Setting, Settings};

/// The sizes of a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Transformer blocks.
    pub layers: usize,
    /// Values in the residual stream, for each token.
    pub width: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Values in one head.
    pub head_size: usize,
    /// The longest text that the model was trained on, in tokens.
    pub trained_context: usize,
    pub(crate) eps: f32,
    /// What the product of a query and a key is multiplied by.
    pub(crate) attention_scale: f32,
    /// Layer `n`, from 1, also divides that product by `n`.
    pub(crate) scales_by_depth: bool,
    pub(crate) activation: Activation,
    pub(crate) rope: Rope,
    pub(crate) experts: Option<Experts>,
    pub(crate) window: Option<Window>,
    pub(crate) delta_net: Option<DeltaNet>,
    /// Logits are squashed by tanh into this magnitude.
    pub(crate) logit_cap: Option<f32>,
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub(crate) count: usize,
    /// How many of them each token visits.
    pub(crate) used: usize,
    /// Whether the weights of the visited ones are rescaled to sum to 1.
    pub(crate) normalised: bool,
}

/// No head is near this size; the bound keeps a damaged file from asking for a huge rope table.
const MAX_HEAD_SIZE: usize = 1 << 16;
const MAX_LAYERS: usize = 1 << 12;

impl Config {
    /// Refuses a sequence of more `tokens` than a `context` holds. Where a longer context would
    /// pass the model's own limit, the error says that.
    #[doc(hidden)]
    pub fn check_length(&self, tokens: usize, context: usize) -> Result<()> {
        if tokens <= context {
            return Ok(());
        }
        let limit = Some(self.trained_context).filter(|limit| (context..tokens).contains(limit));
        Err(Error::ContextFull { tokens, context, limit })
    }

    pub(crate) fn read(checkpoint: &Checkpoint, architecture: &Architecture) -> Result<Self> {
        Self::from_settings(&checkpoint.settings, checkpoint.is_gguf(), architecture)
    }

    pub(crate) fn from_settings(
        settings: &Settings,
        is_gguf: bool,
        architecture: &Architecture,
    ) -> Result<Self> {
        let keys = Keys::new(settings, is_gguf, architecture);
        let width = keys.count("embedding_length", &["hidden_size", "n_embd"])?;
        let heads = keys.count("attention.head_count", &["num_attention_heads", "n_head"])?;
        let kv_heads =
            keys.get("attention.head_count_kv", &["num_key_value_heads"])?.unwrap_or(heads);
        let head_size = keys.get("attention.key_length", &["head_dim"])?.unwrap_or(width / heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(keys
                .settings
                .error(format!("{heads} heads cannot share {kv_heads} key and value heads")));
        }
        if !(1..=MAX_HEAD_SIZE).contains(&head_size) {
            return Err(keys
                .settings
                .error(format!("its heads have {head_size} values, not 1 to {MAX_HEAD_SIZE}")));
        }
        let trained_context =
            keys.get("context_length", &["max_position_embeddings", "n_positions"])?;
        let trained_context = trained_context.filter(|&tokens| tokens > 0).unwrap_or(2048);
        let eps = match keys.get("attention.layer_norm_rms_epsilon", &["rms_norm_eps"])? {
            Some(eps) => eps,
            None => {
                keys.get("attention.layer_norm_epsilon", &["layer_norm_epsilon"])?.unwrap_or(1e-6)
            }
        };
        if keys.get("attention.causal", &["is_causal"])? == Some(false)
            || keys.get("", &["use_bidirectional_attention"])? == Some(true)
        {
            return Err(keys
                .settings
                .error("its attention is not causal, so it generates no text"));
        }
        let pairs = if is_gguf { architecture.gguf_pairs } else { RopePairs::Halves };
        let rope = Rope::read(&keys, "full_attention", head_size, trained_context, pairs)?;
        let layers = keys.count("block_count", &["num_hidden_layers", "n_layer"])?;
        let mut config = Self {
            layers: check_count(layers, MAX_LAYERS, "layers").in_file(&settings.path)?,
            width,
            heads,
            kv_heads,
            head_size,
            trained_context,
            eps,
            attention_scale: (head_size as f32).powf(-0.5),
            scales_by_depth: false,
            activation: Activation::read(&keys)?.unwrap_or(architecture.activation),
            experts: Experts::read(&keys)?,
            window: None,
            delta_net: None,
            logit_cap: keys
                .get("final_logit_softcapping", &["final_logit_softcapping"])?
                .filter(|&cap| cap > 0.0),
            rope,
        };
        (architecture.configure)(&keys, &mut config)?;
        Ok(config)
    }
}

impl Experts {
    fn read(keys: &Keys) -> Result<Option<Self>> {
        let count = keys.get("expert_count", &["num_experts", "num_local_experts"])?.unwrap_or(0);
        if count == 0 {
            return Ok(None);
        }
        let used = keys.count("expert_used_count", &["num_experts_per_tok"])?;
        if used > count {
            return Err(keys
                .settings
                .error(format!("each token is to use {used} of its {count} experts")));
        }
        Ok(Some(Self {
            count,
            used,
            normalised: keys.get("", &["norm_topk_prob"])?.unwrap_or(true),
        }))
    }
}

/// Reads a setting by whichever of its names the model's format uses.
pub(crate) struct Keys<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) is_gguf: bool,
    /// `llama.` in a GGUF file; `text_config/` in the config.json of a model that also sees images.
    prefix: String,
    /// What transformers assumes where config.json is silent.
    defaults: &'static [(&'static str, f64)],
}

impl<'a> Keys<'a> {
    fn new(settings: &'a Settings, is_gguf: bool, architecture: &Architecture) -> Self {
        let prefix = match settings.value("text_config") {
            _ if is_gguf => format!("{}.", architecture.name),
            Some(_) => "text_config/".to_owned(),
            None => String::new(),
        };
        Self {
            settings,
            is_gguf,
            prefix,
            defaults: if is_gguf { &[] } else { architecture.defaults },
        }
    }

    /// Whether the setting is there, and is a list or an object.
    pub(crate) fn is_compound(&self, name: &str) -> bool {
        let value = self.settings.value(&format!("{}{name}", self.prefix));
        value.is_some_and(|value| value.is_array() || value.is_object())
    }

    /// The setting named `gguf` (empty if GGUF has none), or the first of `json` that is there.
    pub(crate) fn get<T: Setting>(&self, gguf: &str, json: &[&str]) -> Result<Option<T>> {
        let names = if self.is_gguf { &[gguf] } else { json };
        let found = names
            .iter()
            .find_map(|name| self.settings.get(&format!("{}{name}", self.prefix)).transpose());
        let default = || self.defaults.iter().find(|(name, _)| names.contains(name));
        Ok(found.transpose()?.or_else(|| T::from_value(&default()?.1.into())))
    }

    /// A count that must be there, and above zero.
    fn count(&self, gguf: &str, json: &[&str]) -> Result<usize> {
        let name = if self.is_gguf { gguf } else { json[0] };
        let missing =
            || self.settings.error(format!("the setting {}{name} is missing or 0", self.prefix));
        self.get(gguf, json)?.filter(|&count| count > 0).ok_or_else(missing)
    }
}
