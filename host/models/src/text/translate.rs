//! A tokenizer in the other format: a folder's as GGUF metadata, and a GGUF file's as JSON files.

use serde_json::{Map, Value, json};
use tokenizers::models::ModelWrapper;
use tokenizers::models::bpe::BPE;
use tokenizers::processors::template::{SpecialToken, Template, TemplateProcessing};
use tokenizers::{Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::Tokenizer;
use super::folder::{TOKENIZER, TOKENIZER_CONFIG};
use super::gguf::{BYTE, CONTROL, NORMAL, SPACE, UNKNOWN, UNUSED, USER_DEFINED, with_words};
use super::pre_tokenizers::PRE_TOKENIZERS;

/// No two ways of cutting text into words cut this alike.
const PROBE: &str = "I'M sure he's  camelCase,HTMLParser 1234567 a1 $+<=>^~|`x (y)/\n/ \
    ...\r\n\r\n \t cafe\u{301} \u{939}\u{93f}\u{902}\u{926}\u{940} \
    a\u{4e2d}\u{6587}\u{3042}\u{d55c} 3.14!\n  z  ";

impl Tokenizer {
    /// The metadata of a GGUF file whose model has embeddings for so many tokens.
    pub(crate) fn to_gguf(&self, vocabulary: usize) -> tokenizers::Result<Map<String, Value>> {
        let ModelWrapper::BPE(model) = self.inner.get_model() else {
            return Err("it is not BPE".into());
        };
        let (tokens, kinds) = self.listed(model, vocabulary);
        let merges: Vec<[String; 2]> =
            serde_json::from_value(serde_json::to_value(model)?["merges"].take())?;
        let mut keys = if model.byte_fallback {
            // SentencePiece first makes the token with the highest score.
            let mut scores = vec![-(merges.len() as f32); vocabulary];
            for (rank, pair) in merges.iter().enumerate().rev() {
                let id = self.inner.token_to_id(&pair.concat());
                id.and_then(|id| scores.get_mut(id as usize)).into_iter().for_each(|score| {
                    *score = -(rank as f32);
                });
            }
            let adds_space = words(&self.inner, "a")?.concat().starts_with(SPACE);
            json!({ "model": "llama", "scores": scores, "add_space_prefix": adds_space })
        } else {
            let merges = Vec::from_iter(merges.iter().map(|pair| pair.join(" ")));
            json!({ "model": "gpt2", "pre": self.pre_tokenizer(model)?, "merges": merges })
        };
        let (framed, plain) = (self.tokens("a", true)?, self.tokens("a", false)?);
        let start = framed.first().copied().filter(|first| plain.first() != Some(first));
        let known = |id: &u32| (*id as usize) < vocabulary;
        let unknown = model.unk_token.as_ref().and_then(|token| self.inner.token_to_id(token));
        keys["tokens"] = tokens.into();
        keys["token_type"] = kinds.into();
        keys["add_bos_token"] = start.is_some().into();
        keys["bos_token_id"] = start.or(self.bos).filter(known).into();
        keys["eos_token_id"] = self.eos.or(self.ends.first().copied()).filter(known).into();
        keys["eos_token_ids"] = self.end_ids().into_iter().filter(known).collect();
        keys["unknown_token_id"] = unknown.filter(known).into();

        let Value::Object(keys) = keys else { unreachable!("it was made as an object") };
        let keys = keys.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
        let template = self.template.as_ref().map(|template| template.source.as_str());
        let keys = keys.chain([("tokenizer.chat_template".to_owned(), template.into())]);
        Ok(keys.filter(|(_, value)| !value.is_null() && *value != json!([])).collect())
    }

    /// The names and the texts of a folder's files. The start and end tokens go into its `config`.
    pub(crate) fn into_files(
        mut self,
        config: &mut Map<String, Value>,
    ) -> tokenizers::Result<[(&'static str, String); 2]> {
        config.insert("bos_token_id".into(), self.bos.into());
        config.insert("eos_token_id".into(), self.end_ids().first().map(|_| self.end_ids()).into());
        let [start, bos, eos] =
            [self.start, self.bos, self.eos].map(|id| self.inner.id_to_token(id?));
        if let Some((id, text)) = self.start.zip(start) {
            let processor = TemplateProcessing::builder()
                .single(Template::try_from("start $A")?)
                .pair(Template::try_from("start $A start:1 $B:1")?)
                .special_tokens(vec![SpecialToken::new("start".into(), vec![id], vec![text])?])
                .build()?;
            self.inner.with_post_processor(Some(processor));
        }
        let options = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": bos,
            "eos_token": eos,
            "clean_up_tokenization_spaces": false,
            "chat_template": self.template.map(|template| template.source),
        });
        Ok([
            (TOKENIZER, self.inner.to_string(false)?),
            (TOKENIZER_CONFIG, format!("{options:#}\n")),
        ])
    }

    fn end_ids(&self) -> Vec<u32> {
        let firsts = self.ends.iter().enumerate().filter(|&(at, id)| !self.ends[..at].contains(id));
        firsts.map(|(_, &id)| id).collect()
    }

    /// The text and the type of each token. Ids that have none get a filler.
    fn listed(&self, model: &BPE, vocabulary: usize) -> (Vec<String>, Vec<u32>) {
        let added = self.inner.get_added_tokens_decoder();
        let describe = |id: u32| {
            let Some(text) = self.inner.id_to_token(id) else {
                return (format!("[PAD{id}]"), UNUSED as u32);
            };
            let is_byte = text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
            let kind = match added.get(&id) {
                _ if model.byte_fallback && is_byte => BYTE,
                _ if model.byte_fallback && model.unk_token.as_ref() == Some(&text) => UNKNOWN,
                Some(token) if token.special => CONTROL,
                // A run of spaces stays a piece, so that it is decoded as spaces.
                Some(_) if !(model.byte_fallback && text.contains(SPACE)) => USER_DEFINED,
                _ => NORMAL,
            };
            (text, kind as u32)
        };
        (0..vocabulary as u32).map(describe).unzip()
    }

    /// GGUF's name for the way in which it cuts text into words.
    fn pre_tokenizer(&self, model: &BPE) -> tokenizers::Result<&'static str> {
        let own = words(&self.inner, PROBE)?;
        for known in PRE_TOKENIZERS.iter().filter(|x| x.whole_words == model.ignore_merges) {
            if words(&with_words(BPE::default(), known)?, PROBE)? == own {
                return Ok(known.names[0]);
            }
        }
        Err("it cuts text into words in a way that opdock knows no name for".into())
    }
}

/// The pieces of text that the tokenizer's model is given.
fn words(tokenizer: &tokenizers::Tokenizer, text: &str) -> tokenizers::Result<Vec<String>> {
    let mut text = PreTokenizedString::from(text);
    if let Some(normaliser) = tokenizer.get_normalizer() {
        text.normalize(|text| normaliser.normalize(text))?;
    }
    if let Some(cutter) = tokenizer.get_pre_tokenizer() {
        cutter.pre_tokenize(&mut text)?;
    }
    let pieces = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
    Ok(pieces.into_iter().map(|(piece, ..)| piece.to_owned()).collect())
}
