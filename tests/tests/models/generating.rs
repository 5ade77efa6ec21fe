//! Generation through the library: its events, and stopping it from another thread.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use opdock::{Canceller, Policy, Registry, Stage};
use opdock_models::{Checkpoint, Context, ContextOptions, Error, Event, Generator, Model};
use opdock_models::{Sampling, Stop, Tokenizer};
use opdock_tests::default_model;

use crate::{assert_close, seeded_gguf, seeded_tokens};

fn context(model: &Model, canceller: &Canceller, options: ContextOptions) -> Context {
    let policy = Policy::default().with_devices(["cpu"]).with_canceller(canceller.clone());
    let workspace = Registry::discover().unwrap().workspace(&policy);
    model.context(workspace.unwrap(), options).unwrap()
}

#[test]
fn what_an_application_holds_can_change_threads() {
    fn moves<T: Send>() {}
    fn is_shared<T: Send + Sync>() {}
    moves::<(opdock::Session, opdock::train::Trainer, Context, Generator)>();
    is_shared::<(Registry, opdock::Workspace, opdock::Plan, opdock::Graph, Model, Canceller)>();
}

#[test]
fn a_reply_is_reported_and_can_be_stopped() -> opdock_models::Result<()> {
    let Some(folder) = default_model() else { return Ok(()) };
    let (model, canceller) = (Model::new(Checkpoint::open(folder)?)?, Canceller::new());
    let tokenizer = Arc::new(Tokenizer::load(model.checkpoint())?);
    let prompt = tokenizer.encode("One, two, three, four,")?;
    let options = ContextOptions::default().with_length(32).with_top_k(1);
    let context = context(&model, &canceller, options);
    let mut generator = Generator::new(context, tokenizer, Sampling::default());

    let mut loaded = 0;
    let stopped = generator.generate(&prompt, 4, |event| {
        if let Event::Preparing(progress) = event {
            loaded = progress.done * 100 / progress.total;
            canceller.cancel();
        }
        Continue(())
    })?;
    assert!(stopped.stop == Stop::Interrupted && stopped.tokens.is_empty() && loaded < 100);
    canceller.resume();

    let (mut text, mut fed, mut compiled) = (String::new(), 0, false);
    let whole = generator.generate(&prompt, 4, |event| {
        match event {
            Event::Preparing(at) => compiled = at.stage == Stage::Compile && at.done == at.total,
            Event::Prompt { done, .. } => fed = done,
            Event::Text(piece) => text += piece,
            _ => {}
        }
        Continue(())
    })?;
    assert_eq!((&*whole.text, &*text, whole.stop), (" five, six,", " five, six,", Stop::Length));
    assert!(compiled && fed == prompt.len());

    let first = |event: Event| if let Event::Text(_) = event { Break(()) } else { Continue(()) };
    let short = generator.generate(&prompt, 4, first)?;
    assert_eq!((&*short.text, short.stop, short.prefill.tokens), (" five", Stop::Interrupted, 1));

    // The context chooses one token on the device, which is too few for this.
    let wild = Sampling::default().with_temperature(50.0).with_top_k(0).with_top_p(1.0);
    generator.set_sampling(wild.with_seed(1));
    assert_ne!(generator.generate(&prompt, 4, |_| Continue(()))?.tokens, whole.tokens);
    Ok(())
}

#[test]
fn a_context_that_is_cancelled_in_mid_step_stays_right() -> opdock_models::Result<()> {
    for name in ["llama3", "qwen35"] {
        let (model, canceller) =
            (Model::new(Checkpoint::open(seeded_gguf(name))?)?, Canceller::new());
        let options = ContextOptions::default().with_length(200).with_batch(64);
        let (mut context, tokens) = (context(&model, &canceller, options), seeded_tokens(1, 192));
        let expected = context.feed(0, &tokens)?.to_vec();
        let mut cancelled = 0;
        while cancelled < 20 {
            context.truncate(0, 0)?;
            let has_started = AtomicBool::new(false);
            let outcome = std::thread::scope(|scope| {
                scope.spawn(|| {
                    while !has_started.load(Ordering::Relaxed) {
                        std::thread::yield_now();
                    }
                    std::thread::sleep(std::time::Duration::from_micros(fastrand::u64(..300)));
                    canceller.cancel();
                });
                has_started.store(true, Ordering::Relaxed);
                context.feed(0, &tokens).map(drop)
            });
            canceller.resume();
            let Err(error) = outcome else { continue };
            assert!(matches!(error, Error::Runtime(opdock::Error::Cancelled)), "{error}");
            cancelled += 1;
            let kept = context.keep_prefix(0, &tokens)?;
            let found = context.feed(0, &tokens[kept..])?.to_vec();
            assert_close(&[found], std::slice::from_ref(&expected), 1e-3, name);
        }
    }
    Ok(())
}
