//! The order of the command line's words.

use std::ffi::OsString;

/// Moves the subcommand's name before the flags that precede it. Otherwise clap would check those
/// apart from the rest, and drop one that is repeated after the name.
pub fn subcommand_first(command: &clap::Command, mut words: Vec<OsString>) -> Vec<OsString> {
    let takes_value = |flag: &str| {
        let name = flag.strip_prefix("--");
        let mut flags = command.get_arguments().filter(|flag| flag.get_action().takes_values());
        name.is_some() && flags.any(|flag| flag.get_long() == name)
    };
    let mut place = 1;
    while let Some(word) = words.get(place).map(|word| word.to_string_lossy()) {
        if !word.starts_with('-') {
            if command.find_subcommand(&*word).is_some() {
                words[1..=place].rotate_right(1);
            }
            break;
        }
        place += 1 + usize::from(takes_value(&word));
    }
    words
}
