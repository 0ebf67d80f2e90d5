//! The text that a model is run on: plain, documents, and conversations.

use microscale::model::{Calibration, Evaluation, Score, Text};
use microscale::{Format, Recipe, Result};
use serde_json::{Value, json};

use crate::evaluation::{TEXT, score};
use crate::support::*;

fn read(scene: &Scene, name: &str, content: &str) -> Result<Text> {
    std::fs::write(scene.path(name), content).unwrap();
    Text::read(scene.path(name))
}

/// Two texts score the same only if they start with the same tokens.
fn scored(scene: &Scene, text: Text) -> Result<Score> {
    Evaluation::new(text).windows(1).window_len(200).run(&scene.open()?, &scene.open()?)
}

fn lines(record: impl Fn(&str) -> Value) -> String {
    TEXT.lines().map(|line| format!("{}\r\n", record(line))).collect()
}

fn conversation(line: &str) -> Value {
    json!({"id": 1, "messages": [{"role": "user", "content": "a <b>"}, {"role": "assistant", "content": line}]})
}

#[test]
fn text_from_windows_gives_the_same_score() {
    let scene = Scene::copy_of(LLAMA);
    scene.write("text.txt", format!("\u{FEFF}{}", TEXT.replace('\n', "\r\n")));
    let model = scene.open().unwrap();
    let text = Text::read(scene.source.join("text.txt")).unwrap();
    assert_eq!(
        Evaluation::new(text).windows(2).run(&model, &model).unwrap(),
        score(&scene, "the sourcé").unwrap()
    );
    assert_fails(
        Evaluation::new(Text::new("xyz")).run(&model, &model),
        &["has 3 tokens", "needs 4096"],
    );
    let evaluation = Evaluation::new(Text::new("xyzxy")).window_len(2);
    assert_fails(evaluation.run(&model, &model), &["fewer windows, at most 2"]);
}

#[test]
fn a_malformed_tokenizer_is_an_error_and_no_panic() {
    let scene = Scene::copy_of(LLAMA);
    let whole = include_str!("../../fixtures/models/llama/tokenizer.json");
    let mut damaged: serde_json::Value = serde_json::from_str(whole).unwrap();
    damaged["normalizer"] = json!({"type": "Precompiled", "precompiled_charsmap": null});
    for text in [&whole[..whole.find("\"decoder\"").unwrap() + 20], &damaged.to_string()] {
        scene.write("tokenizer.json", text);
        let arguments = ["quantize", "--calibrate", "fixtures/text.txt"];
        let (status, text) = run(microscale().args(arguments).args([&scene.source, &scene.out]));
        assert!(
            status == 1 && text.lines().count() == 1 && text.contains("tokenizer.json"),
            "{text}"
        );
    }
}

#[test]
fn documents_are_joined_by_blank_lines_whatever_the_file_is_called() {
    let scene = Scene::copy_of(LLAMA);
    let expected = scored(&scene, Text::new(&TEXT.replace('\n', "\n\n"))).unwrap();
    let records = lines(|line| json!({"text": line, "meta": {}}));
    let list = format!("[{}]", records.trim_end().replace('\n', ","));
    for (name, content) in [("a.jsonl", &records), ("a.txt", &records), ("a.json", &list)] {
        assert_eq!(
            scored(&scene, read(&scene, name, content).unwrap()).unwrap(),
            expected,
            "{name}"
        );
    }
    let braced = format!("{{\"a\": 1}} {TEXT}");
    assert_eq!(
        scored(&scene, read(&scene, "b.txt", &braced).unwrap()).unwrap(),
        scored(&scene, Text::new(&braced)).unwrap()
    );
}

#[test]
fn conversations_go_through_the_models_template() {
    let scene = Scene::copy_of(LLAMA);
    let template = "{% for turn in messages %}\n  {% if turn.role.startswith('u') %}\n{{ turn | tojson }}\
        {% else %}{%- generation -%} {{ turn['content'].upper() + eos_token }}{% endgeneration %}{% endif %}\n{% endfor %}";
    scene.write("chat_template.jinja", template);
    let turn = |line: &str| {
        format!(r#"{{"role": "user", "content": "a <b>"}}{}<|end|>"#, line.to_uppercase())
    };
    let expected = Text::new(&TEXT.lines().map(turn).collect::<String>());
    let text = read(&scene, "a.jsonl", &lines(conversation)).unwrap();
    assert_eq!(scored(&scene, text).unwrap(), scored(&scene, expected).unwrap());
}

#[test]
fn content_is_given_in_the_form_that_the_template_takes() {
    let scene = Scene::copy_of(LLAMA);
    let expected = scored(&scene, Text::new(&TEXT.replace('\n', ""))).unwrap();
    let as_string = lines(|line| json!({"messages": [{"role": "user", "content": line}]}));
    let as_parts = lines(|line| {
        let parts = json!([{"type": "image"}, {"type": "text", "text": line}]);
        json!({"messages": [{"role": "user", "content": parts}]})
    });
    for content in
        ["{{ turn.content }}", "{% for part in turn.content %}{{ part.text }}{% endfor %}"]
    {
        let template = format!("{{% for turn in messages %}}{content}{{% endfor %}}");
        scene.write("chat_template.jinja", template);
        for records in [&as_string, &as_parts] {
            let text = read(&scene, "a.jsonl", records).unwrap();
            assert_eq!(scored(&scene, text).unwrap(), expected, "{content}");
        }
    }
}

#[test]
fn records_from_a_table_may_have_nulls_and_quoted_lists() {
    let scene = Scene::copy_of(LLAMA);
    scene.write("chat_template.jinja", "{{ tools[0].name }}");
    let quoted = lines(
        |line| json!({"text": null, "messages": [], "tools": json!([{"name": line}]).to_string()}),
    );
    let text = read(&scene, "a.jsonl", &format!("{{\"text\": null}}\n{quoted}")).unwrap();
    let expected = Text::new(&format!("\n\n{}", TEXT.replace('\n', "")));
    assert_eq!(scored(&scene, text).unwrap(), scored(&scene, expected).unwrap());
}

#[test]
fn without_a_template_a_conversation_gives_way_to_its_text() {
    let scene = Scene::copy_of(LLAMA);
    std::fs::remove_file(scene.source.join("chat_template.jinja")).unwrap();
    let both = lines(|line| json!({"text": line, "messages": conversation(line)["messages"]}));
    assert_eq!(
        scored(&scene, read(&scene, "a.jsonl", &both).unwrap()).unwrap(),
        scored(&scene, Text::new(&TEXT.replace('\n', "\n\n"))).unwrap()
    );
}

#[test]
fn calibration_takes_records_from_all_over_the_file() {
    let scene = Scene::copy_of(LLAMA);
    let same = lines(|_| json!({"text": TEXT}))
        .lines()
        .take(20)
        .map(|line| format!("{line}\n"))
        .collect::<String>();
    let [first, second] = [("a", &same), ("b", &lines(|_| json!({"text": TEXT.to_uppercase()})))]
        .map(|(name, end)| {
            let end: Vec<_> = end.lines().take(20).collect();
            let text = read(&scene, "a.jsonl", &format!("{same}{}", end.join("\n"))).unwrap();
            let recipe =
                Recipe::new(Format::MXFP4).calibration(Calibration::only_on(text).windows(2));
            scene.quantize_to(scene.path(name), recipe).unwrap();
            contents(&scene.path(name))
        });
    assert!(first != second);
}

#[test]
fn the_seed_chooses_the_samples_that_are_mixed_with_a_text() {
    let scene = Scene::copy_of(LLAMA);
    let [first, second] = ["0", "1"].map(|seed| {
        let options = ["--calibrate", "fixtures/text.txt", "--windows", "3", "--seed", seed];
        let paths = [scene.source.clone(), scene.path(seed)];
        let (status, text) = run(microscale().arg("quantize").args(&paths).args(options));
        assert_eq!(status, 0, "{text}");
        contents(&paths[1])
    });
    assert!(first != second);
}

#[test]
fn a_bad_record_or_template_is_named() {
    let scene = Scene::copy_of(LLAMA);
    assert_fails(
        read(&scene, "a.jsonl", "{\"text\": \"a\"}\n{\"text\": 3}"),
        &["a.jsonl", "record 2"],
    );
    assert_fails(
        read(&scene, "a.jsonl", "{\"text\": \"a\"}\n{\"body\": \"\"}"),
        &["record 2", "`text`"],
    );
    let roleless = read(&scene, "a.jsonl", r#"{"messages": [{"from": "human"}]}"#).unwrap();
    assert_fails(scored(&scene, roleless), &["a.jsonl", "record 1", "`role`"]);
    assert_fails(read(&scene, "a.json", r#"[{"instruction": "a"}]"#), &["record 1", "`text`"]);
    for content in [r#""a\ud83d""#, "1e999"] {
        let record = format!(r#"{{"messages": [{{"role": "user", "content": {content}}}]}}"#);
        let text = read(&scene, "a.jsonl", &record).unwrap();
        assert_fails(scored(&scene, text), &["a.jsonl", "record 1", "`messages`"]);
    }

    let text = read(&scene, "a.jsonl", &lines(conversation)).unwrap();
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (template, word) in [
        ("{{ raise_exception('no system') }}", "no system"),
        ("{% if %}", "malformed"),
        ("{{ messages | tojson(skipkeys=true) }}", "skipkeys"),
        (endless, "fuel"),
    ] {
        scene.write("chat_template.jinja", template);
        assert_fails(scored(&scene, text.clone()), &[word]);
    }
    std::fs::remove_file(scene.source.join("chat_template.jinja")).unwrap();
    assert_fails(scored(&scene, text), &["no chat template"]);
}

#[test]
fn records_may_be_gzipped_and_have_nan_for_an_empty_cell() {
    let scene = Scene::copy_of(LLAMA);
    let records = lines(|line| json!({"text": format!("NaN {line}"), "score": 7}));
    let expected = scored(&scene, read(&scene, "a.jsonl", &records).unwrap()).unwrap();
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut packer, records.replace(":7", ":NaN").as_bytes()).unwrap();
    let packed = packer.finish().unwrap();
    std::fs::write(scene.path("a.json.gz"), &packed).unwrap();
    assert_eq!(scored(&scene, Text::read(scene.path("a.json.gz")).unwrap()).unwrap(), expected);
    std::fs::write(scene.path("cut.gz"), &packed[..99]).unwrap();
    assert_fails(Text::read(scene.path("cut.gz")), &["cut.gz", "gzip"]);
}

#[test]
fn words_outside_a_turns_content_are_refused() {
    let scene = Scene::copy_of(LLAMA);
    let in_part = json!({"role": "user", "content": [{"type": "text", "value": TEXT}]});
    for turn in [json!({"role": "user", "value": TEXT}), in_part] {
        let text = read(&scene, "a.jsonl", &json!({"messages": [turn]}).to_string()).unwrap();
        assert_fails(scored(&scene, text), &["record 1", "`value`", "`content`"]);
    }
}

#[test]
fn a_short_text_is_filled_up_by_sampling_or_refused() {
    let scene = Scene::copy_of(LLAMA);
    let quantize = |calibration: Calibration| {
        scene.quantize(Recipe::new(Format::MXFP4).calibration(calibration.windows(9)))
    };
    let short = Text::new(&TEXT[..1500]);
    assert_fails(quantize(Calibration::only_on(short.clone())), &["of 9 windows", "more text"]);
    assert!(
        quantize(Calibration::on(short))
            .unwrap()
            .warning_codes
            .contains(&microscale::WarningCode::ShortText)
    );
}
