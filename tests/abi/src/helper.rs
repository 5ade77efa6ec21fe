//! The child process of these tests' probes and isolated plugins.

fn main() {
    opdock::serve_if_asked(std::env::args_os());
}
