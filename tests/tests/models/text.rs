//! Tokenizers read from GGUF files, and streaming.

use opdock_models::{Checkpoint, Message, Tokenizer};
use opdock_tests::default_model;
use opdock_tests::gguf::{Gguf, Value};

use crate::smollm2_gguf;

fn tokenizer_of(model: &Gguf) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    Tokenizer::load(&Checkpoint::open(model.write(&folder, "model.gguf")).unwrap()).unwrap()
}

/// `<unk> <s> </s>`, the 256 bytes, and from id 259 the pieces below.
fn sentence_piece() -> Gguf {
    let pieces = [
        ("▁", -9.0),
        ("a", -9.0),
        ("b", -9.0),
        ("c", -9.0),
        ("ab", -2.0),
        ("bc", -1.0),
        ("▁a", -3.0f32),
    ];
    let mut tokens: Vec<_> = ["<unk>", "<s>", "</s>"].map(|text| (text.to_owned(), 0.0, 3)).into();
    tokens.extend((0..=255).map(|byte| (format!("<0x{byte:02X}>"), 0.0, 6)));
    tokens.extend(pieces.map(|(text, score)| (text.to_owned(), score, 1)));
    Gguf::default()
        .with("tokenizer.ggml.model", "llama")
        .with(
            "tokenizer.ggml.tokens",
            Value::from_iter(tokens.iter().map(|token| token.0.as_str())),
        )
        .with("tokenizer.ggml.scores", Value::from_iter(tokens.iter().map(|token| token.1)))
        .with("tokenizer.ggml.token_type", Value::from_iter(tokens.iter().map(|token| token.2)))
}

#[test]
fn sentence_piece_merges_by_score_and_falls_back_to_bytes() {
    let tokenizer = tokenizer_of(&sentence_piece());
    assert_eq!(tokenizer.encode("abc").unwrap(), [1, 265, 264]);
    assert_eq!(tokenizer.encode("ab é</s>").unwrap(), [1, 259, 263, 259, 3 + 0xc3, 3 + 0xa9, 2]);
    assert!(tokenizer.is_end(2) && !tokenizer.is_end(1));

    let bare = sentence_piece()
        .with("tokenizer.ggml.add_bos_token", false)
        .with("tokenizer.ggml.add_space_prefix", false);
    assert_eq!(tokenizer_of(&bare).encode("abc").unwrap(), [260, 264]);
}

#[test]
fn a_conversation_goes_through_the_template() {
    let tokenizer = tokenizer_of(&Gguf::tiny_llama());
    let bytes = |text: &str| text.bytes().map(u32::from).collect::<Vec<_>>();
    let expected = [&[257], &bytes("user\nc")[..], &[256, 258, 257], &bytes("assistant")].concat();
    assert_eq!(tokenizer.encode_chat(&[Message::new("user", "cab")]).unwrap(), expected);
    assert!(tokenizer.is_end(258));
}

#[test]
fn streamed_text_never_breaks_a_character() {
    let text = " a é 日本語🙂🙂 abc";
    for tokenizer in [Gguf::tiny_llama(), sentence_piece()].iter().map(tokenizer_of) {
        let (prompt, whole) =
            (tokenizer.encode("c").unwrap(), tokenizer.encode(&format!("c{text}")).unwrap());
        let mut stream = tokenizer.stream(&prompt).unwrap();
        let pieces: Vec<_> =
            whole[prompt.len()..].iter().map(|&token| stream.push(token).unwrap()).collect();
        assert_eq!(pieces.concat(), text);
        assert!(
            ["é", "本", "🙂"].iter().all(|whole| pieces.iter().any(|piece| piece == whole)),
            "{pieces:?}"
        );

        let first_byte = tokenizer.encode("é").unwrap().into_iter().nth_back(1).unwrap();
        assert_eq!(stream.push(first_byte).unwrap(), "");
        assert_eq!(stream.finish().unwrap(), "\u{fffd}");
    }
}

#[test]
fn every_end_token_of_the_settings_ends_a_reply() {
    let model = Gguf::tiny_llama()
        .with("tokenizer.ggml.eos_token_id", 7u32)
        .with("tokenizer.ggml.eot_token_id", 8u64)
        .with("tokenizer.ggml.eom_token_id", -1i32)
        .with("tokenizer.ggml.eos_token_ids", Value::from_iter([9, 10]));
    let tokenizer = tokenizer_of(&model);
    assert_eq!(Vec::from_iter((0..259).filter(|&id| tokenizer.is_end(id))), [7, 8, 9, 10, 258]);
}

#[test]
fn channels_tell_reasoning_from_the_answer_and_their_headers_are_not_text() {
    let added = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"];
    let tokenizer = tokenizer_of(&Gguf::tiny_llama().with_special_tokens(&added));
    let reply = "<|channel|>analysis<|message|>Hm.<|end|>\
                 <|start|>assistant<|channel|>final<|message|>Paris.<|return|>";
    let mut stream = tokenizer.stream(&tokenizer.encode("<|start|>assistant").unwrap()).unwrap();
    let mut texts = [String::new(), String::new()];
    let tokens = tokenizer.encode(reply).unwrap();
    for token in tokens.into_iter().take_while(|&token| !tokenizer.is_end(token)) {
        let piece = stream.push(token).unwrap();
        texts[usize::from(stream.is_reasoning())] += &piece;
    }
    assert_eq!(texts, ["Paris.", "Hm."]);
}

#[test]
fn a_gguf_vocabulary_gives_the_ids_of_tokenizer_json() {
    const PIECES: [&str; 20] = [
        "the",
        "The",
        " ",
        "   ",
        "\n",
        "\r\n\t",
        "'s",
        "'LL",
        "é",
        "e\u{301}",
        "日本語",
        "🙂",
        "👩‍💻",
        "1",
        "20481",
        "²٣",
        "fn f(x)",
        "->{};",
        "\u{a0}",
        "<|im_end|>",
    ];
    let Some(folder) = default_model() else { return };
    let load = |path| Tokenizer::load(&Checkpoint::open(path).unwrap()).unwrap();
    let (original, converted) = (load(folder), load(smollm2_gguf::converted(folder)));
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..10_000 {
        let text: String = (0..random.usize(..12)).filter_map(|_| random.choice(PIECES)).collect();
        assert_eq!(converted.encode(&text).unwrap(), original.encode(&text).unwrap(), "{text:?}");
    }
}
