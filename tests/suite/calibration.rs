//! Evaluation and calibration, on tiny models.

use microscale::model::{Calibration, Evaluation, Score, Text};
use microscale::{Checkpoint, Format, Layout, Recipe, Result, Target};
use serde_json::json;

use crate::support::*;

const TEXT: &str = include_str!("../../fixtures/text.txt");

fn score(reference: &Scene, candidate: &str) -> Result<Score> {
    Evaluation::new(Text::new(TEXT))
        .windows(2)
        .run(&reference.open()?, &Checkpoint::open(reference.path(candidate))?)
}

fn calibrated(recipe: impl Into<Recipe>) -> Recipe {
    recipe.into().calibration(Calibration::on(Text::new(TEXT)).windows(2))
}

#[test]
fn a_model_scores_perfectly_against_itself() {
    let score = score(&Scene::copy_of(LLAMA), "the sourcé").unwrap();
    assert_eq!(
        (score.kl, score.top1, score.ppl, score.predictions),
        (0.0, 1.0, score.ppl_original, 1022)
    );
}

#[test]
fn calibration_beats_rounding_for_every_format_and_architecture() {
    let models = ["llama", "qwen2", "qwen3", "mistral"].into_iter().cycle();
    for (model, &format) in models.zip(Format::ALL) {
        let scene = with_tokenizer(model);
        scene.quantize_to(scene.path("rounded"), format).unwrap();
        assert!(scene.quantize(calibrated(format)).unwrap().warnings[0].contains("rescaled"));
        let [rounded, fitted] = ["rounded", "out"].map(|name| score(&scene, name).unwrap().kl);
        assert!(fitted < 0.8 * rounded, "{model} {format}: {fitted} against {rounded}");
    }
}

#[test]
fn calibration_leaves_kept_tensors_alone_and_shares_factors() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize(calibrated(Recipe::new(Format::NVFP4).keep("*.0.mlp.up_proj"))).unwrap();
    for name in [UP, "model.layers.0.post_attention_layernorm.weight"] {
        assert_eq!(scene.output().array(name).unwrap(), scene.open().unwrap().array(name).unwrap());
    }
    let [q, v] = ["q", "v"].map(|name| {
        scene.output().tensor(&format!("model.layers.1.self_attn.{name}_proj.weight")).unwrap()
    });
    assert_eq!(q.factors(), v.factors());
}

#[test]
fn self_calibration_depends_on_its_seed_and_not_on_threads() {
    let scene = Scene::copy_of(LLAMA);
    let [first, again, other] = [(1, 5), (3, 5), (1, 6)].map(|(threads, seed)| {
        let target = Target::new(scene.path(&format!("{threads}-{seed}"))).layout(Layout::MLX);
        let recipe =
            Recipe::new(Format::MXFP4).calibration(Calibration::self_sampled(seed).windows(1));
        on_threads(threads, || scene.quantize_to(target.clone(), recipe).unwrap());
        contents(target.path())
    });
    assert!(first == again && first != other);
}

#[test]
fn one_repeated_token_is_a_singular_problem_that_still_has_an_answer() {
    let scene = Scene::copy_of(LLAMA);
    let report = scene
        .quantize(
            Recipe::new(Format::MXFP4).calibration(Calibration::on(Text::new(&"x".repeat(600)))),
        )
        .unwrap();
    assert!(report.warnings[0].contains("512 of 8192") && score(&scene, "out").unwrap().kl < 0.2);
}

#[test]
fn text_from_windows_gives_the_same_score() {
    let scene = Scene::copy_of(LLAMA);
    scene.write("text.txt", format!("\u{FEFF}{}", TEXT.replace('\n', "\r\n")));
    let (model, text) = (scene.open().unwrap(), Text::read(scene.source.join("text.txt")).unwrap());
    assert_eq!(
        Evaluation::new(text).windows(2).run(&model, &model).unwrap(),
        score(&scene, "the sourcé").unwrap()
    );
    assert_fails(
        Evaluation::new(Text::new("xyz")).run(&model, &model),
        &["has 3 tokens", "needs 4096"],
    );
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    let options = [
        ("model_type", json!("gemma"), "gemma"),
        ("hidden_act", json!("gelu"), "gelu"),
        ("rope_parameters", json!({"rope_type": "yarn"}), "yarn"),
        ("num_hidden_layers", json!(3), "model.layers.2"),
    ];
    for (key, value, word) in options {
        let scene = Scene::copy_of(LLAMA);
        scene.edit_config(key, value);
        assert_fails(scene.quantize(calibrated(Format::MXFP4)), &[word]);
        assert!(scene.neighbours().is_empty());
    }
}
