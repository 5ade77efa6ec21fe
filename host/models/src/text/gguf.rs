//! Builds a tokenizer from a GGUF file's vocabulary: byte-level BPE, or SentencePiece.

use std::borrow::Cow;

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::strip::Strip;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{NFC, Prepend, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, decoders, normalizers, pre_tokenizers};

use super::pre_tokenizers::{PRE_TOKENIZERS, PreTokenizer};
use super::{ChatTemplate, Tokenizer};
use crate::error::{InFile, Result};
use crate::files::Settings;
use crate::files::gguf::Arrays;
use crate::files::limits::check_size;

/// Values of `tokenizer.ggml.token_type`.
pub(super) const NORMAL: f64 = 1.0;
pub(super) const UNKNOWN: f64 = 2.0;
pub(super) const CONTROL: f64 = 3.0;
pub(super) const USER_DEFINED: f64 = 4.0;
pub(super) const UNUSED: f64 = 5.0;
pub(super) const BYTE: f64 = 6.0;

/// SentencePiece's stand-in for a space.
pub(super) const SPACE: &str = "\u{2581}";

pub(super) fn load(settings: &Settings, arrays: &Arrays) -> Result<Tokenizer> {
    let model = settings.get::<String>("tokenizer.ggml.model")?.unwrap_or_default();
    let tokens = arrays.strings("tokenizer.ggml.tokens")?;
    if tokens.is_empty() {
        return Err(settings.error(
            "it has no tokenizer, so it takes only token ids, as `logits` and `bench` give",
        ));
    }
    let token_id = |name: &str| {
        // SentencePiece's first three tokens have fixed roles. An id out of range, such as -1, means none.
        let usual =
            ["unknown", "bos", "eos"].iter().position(|&role| model == "llama" && role == name);
        let id = settings.get::<usize>(&format!("tokenizer.ggml.{name}_token_id")).ok()?;
        id.or(usual).filter(|&id| id < tokens.len())
    };
    let for_each_token = |key: &str| match arrays.numbers(key)? {
        values if values.is_empty() || values.len() == tokens.len() => Ok(values),
        values => Err(settings.error(format!(
            "{key} has {} values for {} tokens",
            values.len(),
            tokens.len()
        ))),
    };
    let (bos, eos) = (token_id("bos"), token_id("eos"));

    let (mut inner, adds_start) = match model.as_str() {
        "gpt2" => {
            let words = pre_tokenizer(settings)?;
            let merges = arrays.strings("tokenizer.ggml.merges")?;
            (byte_level(&tokens, &merges, words).in_file(&settings.path)?, words.adds_start)
        }
        "llama" => {
            let scores = for_each_token("tokenizer.ggml.scores")?;
            let adds_space = settings.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
            let unknown = token_id("unknown");
            (sentence_piece(&tokens, &scores, unknown, adds_space).in_file(&settings.path)?, true)
        }
        _ => {
            return Err(
                settings.error(format!("unknown tokenizer {model:?}; opdock knows gpt2 and llama"))
            );
        }
    };
    let kinds = for_each_token("tokenizer.ggml.token_type")?;
    let added = tokens
        .iter()
        .zip(kinds)
        .filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    let added = added.map(|(token, kind)| {
        AddedToken::from(token.as_ref(), kind != USER_DEFINED).normalized(false)
    });
    inner.add_tokens(added).in_file(&settings.path)?;

    let adds_start = settings.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_start);
    let ends = [eos, token_id("eot"), token_id("eom")].into_iter().flatten().map(|id| id as u32);
    let listed = arrays.numbers("tokenizer.ggml.eos_token_ids")?;
    let ends = ends.chain(listed.into_iter().map(|id| id as u32)).collect();
    let text = |id: Option<usize>| id.map(|id| tokens[id].to_string()).unwrap_or_default();
    let template = settings.get("tokenizer.chat_template")?;
    let template =
        template.map(|source| ChatTemplate { source, bos_token: text(bos), eos_token: text(eos) });
    let [bos, eos] = [bos, eos].map(|id| Some(id? as u32));
    Ok(Tokenizer { inner, start: bos.filter(|_| adds_start), bos, eos, ends, template })
}

fn pre_tokenizer(settings: &Settings) -> Result<&'static PreTokenizer> {
    let name = settings.get::<String>("tokenizer.ggml.pre")?.filter(|name| !name.is_empty());
    let name = name.as_deref().unwrap_or("default");
    PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name)).ok_or_else(|| {
        let known: Vec<_> = PRE_TOKENIZERS.iter().map(|known| known.names[0]).collect();
        settings.error(format!("unknown pre-tokenizer {name:?}; opdock knows {}", known.join(", ")))
    })
}

fn vocabulary(tokens: &[Cow<str>]) -> Vocab {
    tokens.iter().zip(0..).map(|(token, id)| (token.to_string(), id)).collect()
}

fn byte_level(
    tokens: &[Cow<str>],
    merges: &[Cow<str>],
    words: &PreTokenizer,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    if merges.is_empty() {
        return Err("its BPE tokenizer has no merges".into());
    }
    let vocabulary = vocabulary(tokens);
    let pair = |merge: &Cow<str>| {
        let pair = merge
            .split_once(' ')
            .filter(|&(left, right)| vocabulary.contains_key(&[left, right].concat()));
        let (left, right) =
            pair.ok_or_else(|| format!("the merge {merge:?} makes no token of its vocabulary"))?;
        Ok((left.to_owned(), right.to_owned()))
    };
    let merges = merges.iter().map(pair).collect::<Result<Merges, String>>()?;
    let model = BPE::builder()
        .vocab_and_merges(vocabulary, merges)
        .ignore_merges(words.whole_words)
        .build()?;
    with_words(model, words)
}

/// A tokenizer that cuts text in this way, and gives the words' bytes to `model`.
pub(super) fn with_words(
    model: BPE,
    words: &PreTokenizer,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let bytes = ByteLevel::new(false, false, false);
    let mut steps = Vec::new();
    for &pattern in words.patterns {
        steps.push(
            Split::new(
                SplitPattern::Regex(pattern.into()),
                SplitDelimiterBehavior::Isolated,
                false,
            )?
            .into(),
        );
    }
    steps.push(bytes.into());
    let mut tokenizer = tokenizers::Tokenizer::new(model);
    tokenizer.with_normalizer(words.composes.then_some(NFC))?;
    tokenizer
        .with_pre_tokenizer(Some(pre_tokenizers::sequence::Sequence::new(steps)))
        .with_decoder(Some(bytes));
    Ok(tokenizer)
}

fn sentence_piece(
    tokens: &[Cow<str>],
    scores: &[f64],
    unknown: Option<usize>,
    adds_space: bool,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let vocabulary = vocabulary(tokens);
    let merges = merges_by_score(tokens, scores, &vocabulary)?;
    let mut model =
        BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).fuse_unk(true);
    if let Some(id) = unknown {
        model = model.unk_token(tokens[id].to_string());
    }
    let mut before = vec![Replace::new(" ", SPACE)?.into()];
    let mut after =
        vec![Replace::new(SPACE, " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    if adds_space {
        before.insert(0, Prepend::new(SPACE.into()).into());
        after.push(Strip::new(' ', 1, 0).into());
    }
    let mut tokenizer = tokenizers::Tokenizer::new(model.build()?);
    tokenizer.with_normalizer(Some(normalizers::Sequence::new(before)))?;
    tokenizer.with_decoder(Some(decoders::sequence::Sequence::new(after)));
    Ok(tokenizer)
}

/// SentencePiece joins the two neighbours that make the token with the highest score. As BPE, that
/// is every way of cutting every token into two others, in order of the token's score.
fn merges_by_score(
    tokens: &[Cow<str>],
    scores: &[f64],
    vocabulary: &Vocab,
) -> Result<Merges, String> {
    /// Far above SentencePiece's own limit on a piece. A longer token is never made by merging.
    const LONGEST_PIECE: usize = 2048;
    /// Each cut of a token reads, and may keep, all its bytes.
    const MAX_CUT_BYTES: usize = 1 << 28;

    let score = |id: usize| scores.get(id).copied().unwrap_or(0.0);
    let mut order: Vec<usize> =
        (0..tokens.len()).filter(|&id| tokens[id].len() <= LONGEST_PIECE).collect();
    let cut_bytes = order.iter().map(|&id| tokens[id].chars().count() * tokens[id].len()).sum();
    check_size(cut_bytes, MAX_CUT_BYTES, "tokens, counting each once for each of its characters")?;
    order.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
    let cuts = order.into_iter().flat_map(|id| {
        let token = &tokens[id];
        token.char_indices().skip(1).map(|(at, _)| token.split_at(at))
    });
    let merges = cuts
        .filter(|&(left, right)| vocabulary.contains_key(left) && vocabulary.contains_key(right));
    Ok(merges.map(|(left, right)| (left.to_owned(), right.to_owned())).collect())
}
