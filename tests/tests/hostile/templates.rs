//! A chat template is code from a model's file. It gets bounded time, memory, stack and output.

use opdock_models::{Checkpoint, Message, Result, Tokenizer};
use opdock_tests::gguf::Gguf;

use crate::assert_refused;

fn render(template: &str, messages: &[Message]) -> Result<String> {
    let folder = tempfile::tempdir().unwrap();
    let file = Gguf::llama(8, 2, 8).with("tokenizer.chat_template", template);
    let tokenizer = Tokenizer::load(&Checkpoint::open(file.write(&folder, "m.gguf"))?)?;
    tokenizer.decode(&tokenizer.encode_chat(messages)?)
}

fn hello(template: &str) -> Result<String> {
    render(template, &[Message::new("user", "hi")])
}

/// A template that starts `ns.a` as `first`, and sets it to `next` again and again.
fn repeating(first: &str, next: &str) -> String {
    format!(
        "{{% set ns = namespace(a={first}) %}}\
         {{% for i in range(20000) %}}{{% set ns.a = {next} %}}{{% endfor %}}done"
    )
}

#[test]
fn no_one_step_makes_a_huge_value() {
    for expression in [
        "'x' * 99999999",
        "99999999 * 'x'",
        "('x' * 9999) * 9999 ~ 'y'",
        "[1] * 99999999999",
        "('x' * 99999) | replace('x', 'y' * 99999)",
        "('x' * 99999).replace('', 'y' * 99999)",
        "range(9999) | join('y' * 99999)",
        "('y' * 99999).join(range(9999))",
        "('y' * 99999).join('x' * 99999)",
        "'a\nb' | indent(9999999999)",
        "'a\nb' | indent(width=9999999999)",
        "['a\nb'] | map('indent', 9999999999) | list",
        "[['a\nb']] | map('map', 'in dent', 9999999999) | list",
        "[1] | batch(9999999999, 0)",
        "[1] | slice(9999999999)",
        "'%9999999999s' | format('a')",
        "'{:9999999999}'.format('a')",
        "('{0}' * 99999).format('y' * 99999)",
        "range(9999) | select('in', range(9999)) | list",
    ] {
        assert_refused(hello(&format!("{{{{ {expression} }}}}")), "handles too much text");
    }
}

#[test]
fn no_loop_grows_a_huge_or_a_deep_value() {
    for (first, next, cause) in [
        ("'x'", "ns.a ~ ns.a", "a value of more than"),
        ("'x'", "ns.a + ns.a", "a value of more than"),
        ("[1]", "ns.a + ns.a", "a value of more than"),
        ("[1]", "[ns.a, ns.a]", "a value of more than"),
        ("'\"'", "ns.a | tojson", "a value of more than"),
        ("[1]", "[ns.a]", "nests values"),
        ("1", "{'k': ns.a}", "nests values"),
        ("1", "ns", "nests values"),
        ("'x' * 500000", "ns.a | upper", "handles too much text"),
    ] {
        assert_refused(hello(&repeating(first, next)), cause);
    }
    let captured = format!(
        "{{% set all %}}{{% for i in range(99999) %}}{}{{% endfor %}}{{% endset %}}",
        "x".repeat(99_999)
    );
    assert_refused(hello(&captured), "handles too much text");
}

#[test]
fn lazy_lists_do_not_pile_up() {
    for next in ["ns.a[:]", "ns.a | reverse", "ns.a * 1"] {
        let template = repeating("[1, 2]", next).replace("20000", "10000") + "{{ ns.a }}";
        assert_eq!(hello(&template).unwrap(), "done[1, 2]");
    }
}

#[test]
fn no_template_overflows_the_stack() {
    for (template, cause) in [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(), "recursion limit"),
        ("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}".to_owned(), "recursion limit"),
        (format!("{{{{ a{} }}}}", "+a".repeat(99_999)), "more than 512 tokens"),
        (format!("{{{{ {}a }}}}", "not ".repeat(49_999)), "more than 512 tokens"),
        (format!("{{{{ {}1{} }}}}", "(".repeat(200), ")".repeat(200)), "recursion limit"),
        (format!("{{% if a %}}{}{{% endif %}}", "{%elif a%}".repeat(9999)), "256 of elif"),
        ("{% if a %}".repeat(9999), "recursion limit"),
        ("x".repeat(300_000), "the limit is 256.0 KiB"),
    ] {
        assert_refused(hello(&template), cause);
    }
    let longest = format!("{{% if a %}}{}{{% else %}}", "{%elif a%}".repeat(256));
    assert_eq!(
        hello(&format!("{longest}{{{{ 1{} }}}}{{% endif %}}", "+1".repeat(250))).unwrap(),
        "251"
    );
}

#[test]
fn the_meter_changes_no_result() {
    let template = "\
        {% macro say(who, mark='!') %}{{ who | upper }}{{ mark * 2 }}{{ caller() if caller }}{% endmacro %}\
        {% set ns = namespace(seen=[], n=2 * 3 ** 2 * 2) %}\
        {% for m in messages[::-1] if m.role != 'system' %}\
          {% set ns.seen = ns.seen + [m.content] %}\
          {% if loop.first %}{% continue %}{% elif 1 < loop.index <= 2 %}{{ say(*[m.role], **{'mark': '?'}) }}{% endif %}\
        {% else %}never{% endfor %}\
        {% for k, v in {'a': 1, 'b': [2]}.items() %}{{ k }}={{ v }};{% endfor %}\
        {% call say('c') %}{{ ns.n }}{% endcall %}\
        {% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}\
        {{ ns.seen | join('+') }}{{ '-'.join(messages | map(attribute='role')) }}\
        {% block end %}{{ '%03d' | format(7) }}{% endblock %}";
    let messages = [("system", "s"), ("user", "u"), ("assistant", "a")];
    assert_eq!(
        render(template, &messages.map(|(role, text)| Message::new(role, text))).unwrap(),
        "USER??a=1;b=[2];C!!36123a+usystem-user-assistant007"
    );
}

#[test]
fn a_long_conversation_has_room_for_a_template_that_looks_back() {
    let template = "{% set ns = namespace(all='') %}{% for m in messages %}\
        {% if messages | length > 1 and messages[loop.index0 - 1].role %}\
        {% set ns.all = ns.all + m.content %}{% endif %}{% endfor %}{{ ns.all | length }}";
    let messages = vec![Message::new("user", "x".repeat(1000)); 1000];
    assert_eq!(render(template, &messages).unwrap(), "1000000");
}

#[test]
fn slices_and_counts_are_pythons() {
    for (expression, expected) in [
        ("messages[1:][::-1]", "[]"),
        ("''[::-1] ~ 'é'[::-1]", "é"),
        ("'abcde'[3:0:-1]", "dcb"),
        ("'abcde'[1:3:-1] ~ 'abcde'[-9::-1] ~ 'abcde'[9:]", ""),
        ("'abcde'[9:-9:-2]", "eca"),
        ("'abcde'[-4:-1:2] ~ 'abcde'[:-9] ~ 'abcde'[::-9223372036854775807]", "bde"),
        ("range(5)[1:][:2] + [7, 8][-1:] + missing[1:]", "[1, 2, 8]"),
        ("['aéc'.count(''), 'aaaaa'.count('aa'), [1, 1].count(1)]", "[4, 2, 2]"),
    ] {
        assert_eq!(hello(&format!("<{{{{ {expression} }}}}>")).unwrap(), format!("<{expected}>"));
    }
    assert_refused(hello("{{ 'a'[::0] }}"), "cannot step by 0");
    assert_refused(hello("{{ 7[1:] }}"), "cannot be sliced");
}

#[test]
fn a_template_that_trips_the_engine_is_an_error() {
    for template in [
        "{% for i in [1] %}{{ loop.cycle() }}{% endfor %}",
        "{{ 5 is divisibleby(0) }}",
        "{{ '%.99999f' | format(1.0) }}",
        "{% for i in [1] %}{% with %}{% break %}{% endwith %}{% endfor %}",
    ] {
        assert_refused(hello(template), "chat template failed");
    }
}
