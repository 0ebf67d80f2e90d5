//! Evaluating on the reference's answers to prompts.

use microscale::model::{Evaluation, Score, Text};
use microscale::{Checkpoint, Result};
use serde_json::json;

use crate::support::*;

const TEMPLATE: &str = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}\
    {% if add_generation_prompt %}assistant: {% endif %}";

fn chat_model() -> Scene {
    let scene = Scene::copy_of("fixtures/trained/model");
    scene.write("chat_template.jinja", TEMPLATE);
    scene
}

fn against_itself(scene: &Scene, prompts: Text) -> Result<Score> {
    Evaluation::on_answers_to(prompts).window_len(96).run(&scene.open()?, &scene.open()?)
}

#[test]
fn lines_documents_and_records_are_the_same_prompts() {
    let scene = chat_model();
    let records = [
        json!({"text": "Who?"}),
        json!({"messages": [{"role": "user", "content": "Why not?"}, {"role": "assistant", "content": "So."}]}),
    ];
    std::fs::write(scene.path("a.jsonl"), format!("{}\n{}", records[0], records[1])).unwrap();
    let [lines, documents, records] = [
        Text::new("Who?\r\n\r\nWhy not?\r\n"),
        Text::of_documents(["Who?", "Why not?"]),
        Text::read(scene.path("a.jsonl")).unwrap(),
    ]
    .map(|prompts| against_itself(&scene, prompts).unwrap());
    assert_eq!([documents, records], [lines; 2]);
    assert_eq!((lines.kl, lines.answers.unwrap().count), (0.0, 2));
}

#[test]
fn an_answer_ends_at_a_stop_token_which_is_scored_too() {
    let scene = chat_model();
    let prompts = Text::new("Who?\nWhy not?\nWhen?");
    let endless = against_itself(&scene, prompts.clone()).unwrap().answers.unwrap();
    assert_eq!([endless.unended_original, endless.unended], [3, 3]);

    let stops = json!({"eos_token_id": Vec::from_iter(0..10_000)});
    scene.write("generation_config.json", stops.to_string());
    let brief = against_itself(&scene, prompts).unwrap();
    assert_eq!((brief.predictions, brief.answers.unwrap().unended), (3, 0));
}

#[test]
fn a_candidate_that_repeats_itself_is_told_from_its_reference() {
    let [reference, candidate] = [chat_model(), chat_model()];
    // With a tied head and no layers to speak of, each token predicts itself.
    candidate.edit_config("model_type", json!("granite"));
    candidate.edit_config("residual_multiplier", json!(1e-6));
    candidate.edit_config("logits_scaling", json!(0.01));
    let candidate = Checkpoint::open(&candidate.source).unwrap();
    let evaluation = Evaluation::on_answers().windows(4).window_len(160);
    let score = evaluation.run(&reference.open().unwrap(), &candidate).unwrap();
    let answers = score.answers.unwrap();
    assert_eq!([answers.count, answers.looping_original, answers.looping], [4, 0, 4]);
    assert!(score.to_string().contains("Of 4 answers"), "{score}");
}

#[test]
fn prompts_that_cannot_be_answered_are_refused() {
    let scene = chat_model();
    assert_fails(against_itself(&scene, Text::new(" \n")), &["no prompts"]);
    std::fs::write(scene.path("long.txt"), format!("Who?\n{}", "Why? ".repeat(99))).unwrap();
    let long = Text::read(scene.path("long.txt")).unwrap();
    assert_fails(against_itself(&scene, long), &["long.txt", "prompt 2 has", "window of 96"]);
    for (record, cause) in [
        (json!({"text": ""}), "empty"),
        (json!({"messages": []}), "no turn"),
        (json!({"messages": [{"role": "assistant", "content": "So."}]}), "no turn"),
    ] {
        std::fs::write(scene.path("a.jsonl"), record.to_string()).unwrap();
        let prompts = Text::read(scene.path("a.jsonl")).unwrap();
        assert_fails(against_itself(&scene, prompts), &["a.jsonl", "record 1", cause]);
    }
}
