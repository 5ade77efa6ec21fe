//! `opdock chat`, through a pipe and on a terminal, with a tiny model whose tokens are bytes.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use opdock_tests::gguf::{Gguf, Tensor};

use crate::column;
use crate::model_commands::Tiny;

/// A model that answers everything with the letter `z`, and never stops.
fn sleeper() -> Gguf {
    let mut model = Gguf::tiny_llama();
    let mut output = [[0.0; 64]; 259];
    output[usize::from(b'z')].fill(1.0);
    for (name, values) in [("token_embd", [[1e3; 64]; 259]), ("output", output)] {
        model
            .tensors
            .insert(format!("{name}.weight"), Tensor::f32(&[259, 64], values.as_flattened()));
    }
    model
}

/// How many tokens each turn fed, by the lines that report on the replies.
fn fed(notes: &str) -> Vec<usize> {
    let count = |line: &str| line.strip_prefix("prompt: ")?.split(' ').next()?.parse().ok();
    notes.lines().filter_map(count).collect()
}

#[test]
fn a_reply_is_the_one_that_run_gives() {
    let tiny = Tiny::new();
    let messages =
        &tiny.command("chat -n 4").stdin("\u{feff}hello there\r\n\r\nagain").json()["messages"];
    assert_eq!(column(messages, "role"), ["user", "assistant", "user", "assistant"]);
    assert_eq!([&messages[0]["content"], &messages[2]["content"]], ["hello there", "again"]);
    assert_eq!(messages[1]["content"], tiny.command("run -n 4").arg("hello there").json()["text"]);
}

#[test]
fn a_turn_feeds_only_what_is_new_until_the_oldest_must_make_way() {
    let outcome =
        Tiny::of(&sleeper()).command("chat -n 2 --context 80").stdin(&"hi\n".repeat(4)).succeeds();
    assert_eq!(outcome.stdout, "zz\n".repeat(4));
    // A message is 19 tokens, and closing the reply before it takes 4. The fourth prompt would be
    // 88, so it starts afresh, where the cache holds all but its last token.
    assert_eq!(fed(&outcome.stderr), [19, 23, 23, 1], "{}", outcome.stderr);
    assert_eq!(outcome.stderr.matches("oldest turns are forgotten").count(), 1);
}

#[test]
fn what_cannot_be_a_conversation_says_why() {
    let base_model = Tiny::of(&Gguf::tiny_llama().without("tokenizer.chat_template"));
    base_model.command("chat").fails_with(&["no chat template", "`run`"]);
    let outcome = Tiny::new().command("chat --context 30").stdin(&"x".repeat(30)).run();
    assert!(outcome.status == 1 && outcome.stderr.contains("message is too long"), "{outcome:?}");
}

/// A command on a terminal of its own. It cannot write far ahead of what has been looked at.
struct Terminal {
    child: Child,
    keyboard: File,
    screen: Receiver<u8>,
}

impl Terminal {
    fn start(mut command: opdock_tests::Opdock) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        let process = command.command().env("TERM", "xterm").stdin(pty.slave);
        // SAFETY: `login_tty` makes only system calls, which is what a forked child may do.
        unsafe {
            process.pre_exec(|| Ok(nix::errno::Errno::result(nix::libc::login_tty(0)).map(drop)?));
        }
        let (child, keyboard) = (process.spawn().unwrap(), File::from(pty.master));
        let ((sender, screen), mut display) = (sync_channel(0), keyboard.try_clone().unwrap());
        std::thread::spawn(move || {
            let mut byte = [0];
            while display.read_exact(&mut byte).is_ok() && sender.send(byte[0]).is_ok() {}
        });
        Self { child, keyboard, screen }
    }

    /// Types `keys`, and gives what is shown up to the end of `awaited`.
    #[track_caller]
    fn press(&mut self, keys: &str, awaited: &str) -> String {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        let mut shown = Vec::new();
        while !shown.ends_with(awaited.as_bytes()) {
            match self.screen.recv_timeout(Duration::from_secs(120)) {
                Ok(byte) => shown.push(byte),
                Err(error) => panic!("no {awaited:?} ({error}) in {}", shown.escape_ascii()),
            }
        }
        String::from_utf8_lossy(&shown).into_owned()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // It has ended already, unless the test failed.
        let _ = self.child.kill();
    }
}

#[test]
fn ctrl_c_stops_the_reply_or_clears_the_line_and_ctrl_d_ends_the_program() {
    let tiny = Tiny::of(&sleeper());
    let mut terminal = Terminal::start(tiny.command("chat -n 200000 --context 300000"));
    terminal.press("", "> ");
    for _ in 0..2 {
        terminal.press("hello\r", "zzz");
        terminal.press("\x03", "stopped by the interrupt");
        terminal.press("", "> ");
    }
    terminal.press("never mind", "never mind");
    terminal.press("\x03", "\n");
    assert!(!terminal.press("", "> ").contains('z'));
    terminal.press("\x04", "\n");
    assert_eq!(terminal.child.wait().unwrap().code(), Some(0));
}

#[test]
fn lines_can_be_edited_and_recalled() {
    const UP: &str = "\x1b[A";
    const LEFT: &str = "\x1b[D";

    let tiny = Tiny::of(&sleeper());
    let mut terminal = Terminal::start(tiny.command("chat -n 1 --json"));
    // With --json there is no prompt to wait for, but the editor asks for bracketed paste.
    let ready = "\x1b[?2004h";
    terminal.press("", ready);
    for keys in [format!("cé{LEFT}af"), format!("{UP}\x7fe"), "\x1b[200~a\nb\x1b[201~".into()] {
        terminal.press(&format!("{keys}\r"), ready);
    }
    let shown = terminal.press("\x04", "]}");
    let said: serde_json::Value = shown[shown.find('{').unwrap()..].parse().unwrap();
    assert_eq!(column(&said["messages"], "content"), ["café", "z", "cafe", "z", "a\nb", "z"]);
}
