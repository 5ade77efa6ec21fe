//! Renders a conversation with a model's Jinja template, as transformers does, in bounded time.

use std::fmt::Write;

use minijinja::value::{Kwargs, Value};
use minijinja::{Environment, ErrorKind, context};

use crate::error::{Error, Result};

/// Template instructions allowed for a conversation, and for each of its messages.
const FUEL: u64 = 200_000;
const FUEL_PER_MESSAGE: u64 = 20_000;
/// The bytes that a template may write beyond four times those of the messages.
const MAX_ADDED_BYTES: usize = 1 << 20;

/// One turn of a conversation.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
    /// What else a template may read, such as `reasoning_content` or `tool_calls`.
    #[serde(flatten)]
    pub extra: serde_json::Map<String, serde_json::Value>,
}

impl Message {
    /// A turn by `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), extra: serde_json::Map::new() }
    }
}

pub(super) struct ChatTemplate {
    pub(super) source: String,
    pub(super) bos_token: String,
    pub(super) eos_token: String,
}

impl ChatTemplate {
    /// The conversation, and then the start of a reply if one is `prompted`.
    pub(super) fn render(&self, messages: &[Message], prompted: bool) -> Result<String> {
        let failed = |cause: &dyn std::fmt::Display| {
            let advice = if prompted { "; --raw skips the template" } else { "" };
            Error::Invalid(format!("the model's chat template failed: {cause}{advice}"))
        };
        let source = self.portable_source();
        let mut jinja = environment();
        jinja.set_fuel(Some(FUEL + FUEL_PER_MESSAGE * messages.len() as u64));
        let template = jinja.template_from_str(&source).map_err(|error| failed(&error))?;
        let (bos_token, eos_token) = (&self.bos_token, &self.eos_token);
        let variables = context! {
            messages, bos_token, eos_token, add_generation_prompt => prompted, tools => (), documents => (),
        };

        let limit = MAX_ADDED_BYTES
            + 4 * messages.iter().map(|message| message.content.len()).sum::<usize>();
        let mut text = vec![0; limit];
        let mut room = &mut text[..];
        template.render_captured_to(variables, &mut room).map_err(|error| match error.kind() {
            ErrorKind::WriteFailure => failed(&format!("it writes more than {limit} bytes")),
            ErrorKind::OutOfFuel => failed(&"it runs for too long"),
            _ => failed(&error),
        })?;
        let written = limit - room.len();
        Ok(String::from_utf8_lossy(&text[..written]).into_owned())
    }

    /// Python's Jinja reads any line ending as `\n`, and transformers gives it a `generation`
    /// block that only marks text.
    fn portable_source(&self) -> String {
        let mut source = self.source.replace("\r\n", "\n").replace('\r', "\n");
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            for (open, close) in
                [("{% ", " %}"), ("{%- ", " %}"), ("{% ", " -%}"), ("{%- ", " -%}")]
            {
                source = source
                    .replace(&format!("{open}{tag}{close}"), &format!("{open}{plain}{close}"));
            }
        }
        source
    }
}

fn environment<'a>() -> Environment<'a> {
    let invalid = |cause: String| minijinja::Error::new(ErrorKind::InvalidOperation, cause);
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", move |message: String| Err::<(), _>(invalid(message)));
    jinja.add_function("strftime_now", move |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Utc::now().format(format))
            .map_err(|_| invalid(format!("bad date format {format}")))?;
        Ok(text)
    });
    // Templates ask this of `tools`, and in Python `None` is not iterable.
    jinja.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    // The stock filter escapes HTML.
    jinja.add_filter("tojson", move |value: Value, _layout: Kwargs| {
        serde_json::to_string(&value).map_err(|error| invalid(error.to_string()))
    });
    jinja
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String> {
        let template = ChatTemplate {
            source: source.into(),
            bos_token: "<s>".into(),
            eos_token: "</s>".into(),
        };
        template.render(&[Message::new("user", " a<b ")], true)
    }

    #[test]
    fn templates_may_use_what_transformers_offers() {
        let source = "{{ bos_token }}{% for m in messages %}\r\n  {% generation %}{{ m.content.strip() | tojson }}\
                      {% endgeneration %}{% endfor %}{{ strftime_now('%Y') | length }}\r{{ eos_token }}";
        assert_eq!(render(source).unwrap(), "<s>\"a<b\"4\n</s>");
    }

    #[test]
    fn none_is_not_iterable() {
        let source =
            "{% if tools is iterable %}tools{% endif %}{% if messages is iterable %}ok{% endif %}";
        assert_eq!(render(source).unwrap(), "ok");
    }

    #[test]
    fn a_bad_template_is_stopped_with_the_cause() {
        for (source, cause) in [
            ("{{ raise_exception('no system role') }}", "no system role"),
            (
                "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
                "too long",
            ),
            ("{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "writes more than"),
            ("{% if %}", "syntax error"),
        ] {
            let error = render(source).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
