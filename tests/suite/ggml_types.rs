//! MX's companions in a GGUF: K-quants, IQ4 and Q8_0, by rounding, with an importance matrix, and
//! calibrated.

use std::fs;

use microscale::ndarray::{ArrayD, Axis};
use microscale::{
    Checkpoint, Encoding, ErrorStats, Format, GgmlFormat, ImportanceMatrix, Layout, Plan, Recipe,
    Report, Target, WarningCode, check,
};
use serde_json::json;

use crate::foreign_gguf::{bytes_of, gguf_of};
use crate::gguf::{count, holds, key, text};
use crate::support::*;

const WEIGHT: &str = "blk.0.ffn_up.weight";
const EXPERTS: &str = "blk.1.ffn_up_exps.weight";

/// A GGUF of an architecture that has no family here.
fn unknown_model(scene: &Scene, tensors: &[(&str, &ArrayD<f32>)]) -> Checkpoint {
    let stored: Vec<_> =
        tensors.iter().map(|&(name, values)| (name, values.shape(), 0, bytes_of(values))).collect();
    gguf_of(scene, &[key("general.architecture", 8, &text("novel"))], &stored)
}

fn quantize(
    scene: &Scene,
    source: &Checkpoint,
    recipe: impl Into<Recipe>,
) -> microscale::Result<Checkpoint> {
    let target = Target::new(scene.path("out.gguf")).if_exists(microscale::IfExists::Replace);
    Plan::quantize(source, target, recipe)?.run()?;
    Checkpoint::open(scene.path("out.gguf"))
}

/// The fixture's Llama with random weights in rows of 256.
pub fn wide_llama() -> Scene {
    let scene = Scene::copy_of(LLAMA);
    let widen = |(seed, tensor): (usize, Raw)| {
        let shape: Vec<_> =
            tensor.shape.iter().map(|&len| if len > 256 { len } else { 256 }).collect();
        let values = random(&shape, seed as u64) * random(&shape, 99 + seed as u64);
        in_bf16(&tensor.name, &if shape.len() == 1 { values * 0.5 + 1.0 } else { values * 0.2 })
    };
    let tensors: Vec<_> = raws_of(&scene.source).into_iter().enumerate().map(widen).collect();
    scene.write("model.safetensors", file_of(&tensors));
    let sizes = [
        ("hidden_size", 256),
        ("intermediate_size", 256),
        ("head_dim", 64),
        ("num_attention_heads", 4),
        ("num_key_value_heads", 4),
    ];
    sizes.into_iter().for_each(|(key, size)| scene.edit_config(key, json!(size)));
    scene
}

pub fn encoding_of(report: &Report, name: &str) -> String {
    let tensor = report.tensors.iter().find(|tensor| tensor.name.contains(name)).unwrap();
    tensor.encoding.map_or("dense".into(), |encoding| encoding.to_string())
}

#[test]
fn every_type_decodes_to_the_bits_of_gguf_py() {
    let [packed, expected] = ["gguf", "safetensors"]
        .map(|kind| Checkpoint::open(format!("fixtures/numbers/ggml.{kind}")).unwrap());
    assert_eq!(packed.tensors().len(), 12);
    for name in names_of(&packed) {
        let [found, expected] =
            [&packed, &expected].map(|file| file.array(&name).unwrap().mapv(f32::to_bits));
        assert_eq!(found, expected, "{name}");
    }
    assert!(check(&packed).unwrap().warnings.is_empty());
}

#[test]
fn rounding_loses_less_than_llama_quantize_does() {
    let scene = Scene::empty();
    let theirs = Checkpoint::open("fixtures/numbers/ggml.safetensors").unwrap();
    let values = theirs.array("source").unwrap();
    let source = unknown_model(&scene, &[(WEIGHT, &values)]);
    for &format in GgmlFormat::ALL {
        let ours = quantize(&scene, &source, format).unwrap();
        assert_eq!(ours.info(WEIGHT).unwrap().encoding(), format.to_string());
        let [ours, theirs] = [ours.array(WEIGHT), theirs.array(&format.to_string())]
            .map(|decoded| ErrorStats::between(&values, &decoded.unwrap()).unwrap().snr_db());
        assert!(ours > theirs, "{format}: {ours} dB against {theirs}");
    }
}

#[test]
#[cfg(feature = "cli")]
fn every_instruction_set_and_thread_count_rounds_to_the_same_bytes() {
    let scene = Scene::empty();
    let mut values = random(&[37, 256], 1) * random(&[37, 1], 2).mapv(|x| 1e4_f32.powf(x - 1.0));
    for (row, value) in [0.0, -0.0, 1.0, -3.0, 1e-40].into_iter().enumerate() {
        values.index_axis_mut(Axis(0), row).fill(value);
    }
    let source = unknown_model(&scene, &[(WEIGHT, &values)]);
    for format in GgmlFormat::ALL {
        let decoded = quantize(&scene, &source, *format).unwrap().array(WEIGHT).unwrap();
        assert!(ErrorStats::between(&values, &decoded).unwrap().max_error() < 0.15, "{format}");
        for level in ["avx2", "baseline"] {
            let mut command = microscale();
            command.env("MICROSCALE_SIMD", level).args([
                "quantize",
                "--force",
                "--threads=1",
                "--format",
            ]);
            assert_eq!(
                run(command.arg(format.to_string()).arg(source.path()).arg(scene.path("b.gguf"))).0,
                0
            );
            assert!(
                fs::read(scene.path("b.gguf")).unwrap()
                    == fs::read(scene.path("out.gguf")).unwrap(),
                "{format} {level}"
            );
        }
    }
}

#[test]
fn what_cannot_be_written_is_refused_by_name() {
    let scene = Scene::copy_of(LLAMA);
    assert_fails("q2_k".parse::<Encoding>(), &["`q2_k`", "q3_k"]);
    assert_fails(scene.quantize(GgmlFormat::Q4_K), &["q4_k", "gguf"]);
    for (value, cause) in [(f32::NAN, "NaN at [0, 0]"), (1e30, "too large")] {
        let source = unknown_model(&scene, &[(WEIGHT, &ArrayD::from_elem(vec![1, 256], value))]);
        for &format in GgmlFormat::ALL {
            assert_fails(quantize(&scene, &source, format), &[WEIGHT, cause]);
        }
    }
    let foreign = gguf_of(&scene, &[], &[(WEIGHT, &[1, 256], 16, vec![0; 66])]);
    assert_fails(foreign.array(WEIGHT), &[WEIGHT, "IQ2_XXS"]);
}

#[test]
fn a_named_format_goes_to_every_linear_layer_and_the_embedding_gets_a_wide_one() {
    let cases = [
        (wide_llama(), Encoding::from(GgmlFormat::Q4_K), ["q4_k", "q6_k"], 14),
        (wide_llama(), Format::MXFP4.into(), ["mxfp4", "q6_k"], 38),
        (wide_llama(), GgmlFormat::Q8_0.into(), ["q8_0", "q8_0"], 7),
        (Scene::copy_of(LLAMA), GgmlFormat::Q4_K.into(), ["q5_0", "q8_0"], 8),
        (Scene::copy_of(LLAMA), GgmlFormat::IQ4_XS.into(), ["iq4_nl", "q8_0"], 25),
    ];
    for (scene, format, expected, file_type) in cases {
        let report = scene.quantize_to(scene.path("a.gguf"), format).unwrap();
        assert_eq!(["down_proj", "embed_tokens"].map(|name| encoding_of(&report, name)), expected);
        let is_widened = expected[0] != format.to_string();
        assert_eq!(report.warning_codes.contains(&WarningCode::FormatWidened), is_widened);
        assert!(holds(
            &fs::read(scene.path("a.gguf")).unwrap(),
            &count("general.file_type", file_type)
        ));
    }
    let scene = Scene::copy_of(LLAMA);
    let embedding = |name, layout, recipe| {
        encoding_of(
            &scene.quantize_to(Target::new(scene.path(name)).layout(layout), recipe).unwrap(),
            "embed_tokens",
        )
    };
    assert_eq!(embedding("mlx", Layout::MLX, Recipe::new(Format::MXFP4)), "mxfp8-e4m3");
    assert_eq!(
        embedding("a.gguf", Layout::GGUF, Recipe::new(Format::MXFP4).keep("*embed*")),
        "dense"
    );
    // A recipe file that a release wrote keeps its meaning.
    fs::write(scene.path("old.json"), r#"{"version": 1, "format": "mxfp4"}"#).unwrap();
    assert_eq!(
        embedding("b.gguf", Layout::GGUF, Recipe::read(scene.path("old.json")).unwrap()),
        "dense"
    );
}

#[test]
fn several_sizes_each_fit_their_bits_and_lose_less_the_more_they_have() {
    let scene = wide_llama();
    let source = scene.open().unwrap();
    let sizes = [3.7, 4.6, 6.0];
    let targets = sizes.map(|bits| (Target::new(scene.path(&format!("{bits}.gguf"))), bits));
    let plans = Plan::quantize_to_bits(&source, targets, Recipe::default(), |_| {
        std::ops::ControlFlow::Continue(())
    });
    let reports: Vec<_> = plans.unwrap().into_iter().map(|plan| plan.run().unwrap()).collect();
    for (report, bits) in reports.iter().zip(sizes) {
        assert!((0.98 * bits..=bits).contains(&report.bits_per_weight), "{report}");
        assert!(
            report
                .tensors
                .iter()
                .all(|tensor| !matches!(tensor.format, Some(Format::NVFP4 | Format::MXINT8)))
        );
    }
    assert!(reports.is_sorted_by_key(|report| report.error.unwrap().snr_db()));
    scene.quantize_to(scene.path("alone.gguf"), Recipe::default().bits(4.6)).unwrap();
    assert!(
        fs::read(scene.path("alone.gguf")).unwrap() == fs::read(scene.path("4.6.gguf")).unwrap()
    );
    assert_fails(
        scene.quantize_to(scene.path("b.gguf"), Recipe::default().bits(3.0)),
        &["3 bits", "takes 3.4"],
    );
}

/// Writes sums of squares in the GGUF form, or in the older one.
fn matrix(scene: &Scene, sums: &[(&str, &ArrayD<f32>)], is_old: bool) -> ImportanceMatrix {
    let path = scene.path("imatrix");
    if is_old {
        let number = |number: usize| (number as u32).to_le_bytes().to_vec();
        let entry = |&(name, sums): &(&str, &ArrayD<f32>)| {
            [number(name.len()), name.into(), number(1), number(sums.len()), bytes_of(sums)]
                .concat()
        };
        fs::write(&path, [number(sums.len()), sums.iter().flat_map(entry).collect()].concat())
            .unwrap();
    } else {
        let other = Scene::empty();
        let names: Vec<_> = sums.iter().map(|(name, _)| format!("{name}.in_sum2")).collect();
        let named: Vec<_> =
            names.iter().zip(sums).map(|(name, (_, sums))| (&**name, *sums)).collect();
        fs::copy(unknown_model(&other, &named).path(), &path).unwrap();
    }
    ImportanceMatrix::read(path).unwrap()
}

#[test]
fn an_importance_matrix_lowers_the_error_that_it_weighs_for_each_expert() {
    let scene = Scene::empty();
    let values = random(&[3, 8, 256], 1) * random(&[3, 8, 256], 2);
    let source = unknown_model(&scene, &[(EXPERTS, &values)]);
    let mut sums = random(&[3, 256], 3).mapv(|x| (6.0 * x).exp());
    // An expert that saw no token.
    sums.index_axis_mut(Axis(0), 2).fill(0.0);
    let formats = GgmlFormat::ALL.iter().map(|&format| Encoding::from(format));
    for format in formats.chain([Format::MXFP4.into(), Format::NVFP4.into()]) {
        let losses = |recipe| {
            let errors =
                quantize(&scene, &source, recipe).unwrap().array(EXPERTS).unwrap() - &values;
            (errors.pow2().sum_axis(Axis(1)) * (&sums + 1e-9)).sum_axis(Axis(1))
        };
        let plain = losses(Recipe::new(format));
        let [new, old] = [false, true].map(|is_old| {
            losses(Recipe::new(format).importance_matrix(matrix(
                &scene,
                &[(EXPERTS, &sums)],
                is_old,
            )))
        });
        let ratios = &new / &plain;
        assert!(
            new == old && ratios[0] < 0.95 && ratios[1] < 0.95 && ratios[2] <= 1.0,
            "{format}: {ratios}"
        );
    }
}

#[test]
fn an_importance_matrix_of_another_model_is_refused_by_tensor() {
    let scene = Scene::empty();
    let (values, second, down) =
        (random(&[4, 256], 1), "blk.1.ffn_up.weight", "blk.0.ffn_down.weight");
    let source = unknown_model(&scene, &[(WEIGHT, &values), (second, &values), (down, &values)]);
    let [fitting, short] = [256, 128].map(|len| ArrayD::ones(vec![1, len]));
    let plan = |sums: &[(&str, &ArrayD<f32>)]| {
        let recipe = Recipe::default().importance_matrix(matrix(&scene, sums, false));
        Plan::quantize(&source, scene.path("out.gguf"), recipe)
            .map(|plan| plan.report().warning_codes.clone())
    };
    assert_fails(plan(&[(WEIGHT, &short), (second, &fitting)]), &["imatrix", WEIGHT, "128", "256"]);
    assert_fails(
        plan(&[(WEIGHT, &fitting), (second, &fitting), (EXPERTS, &fitting)]),
        &[EXPERTS, "not in the model"],
    );
    assert_fails(plan(&[(WEIGHT, &fitting)]), &[second, "no importances"]);
    assert_eq!(
        plan(&[(WEIGHT, &fitting), (second, &fitting)]).unwrap(),
        [WarningCode::NotCalibrated]
    );
    for other in [source.path(), "fixtures/text.txt".as_ref()] {
        assert_fails(ImportanceMatrix::read(other), &["not an importance matrix"]);
    }
}

#[test]
#[cfg(feature = "model")]
fn the_solver_calibrates_every_type() {
    use microscale::model::{Calibration, Text};

    use crate::evaluation::{TEXT, score};

    let scene = wide_llama();
    for &format in GgmlFormat::ALL {
        let recipe = Recipe::new(format).keep("*embed_tokens");
        let calibrated =
            recipe.clone().calibration(Calibration::only_on(Text::new(TEXT)).windows(2));
        let [rounded, fitted] = [("a", recipe), ("b", calibrated)].map(|(name, recipe)| {
            let name = format!("{name}-{format}.gguf");
            scene.quantize_to(scene.path(&name), recipe).unwrap();
            score(&scene, &name).unwrap().kl
        });
        assert!(fitted < 0.5 * rounded, "{format}: {fitted} against {rounded}");
    }
}

#[test]
fn more_room_never_buys_a_worse_model() {
    let scene = Scene::copy_of("fixtures/trained/model");
    let [snug, roomy] = [8.6, 9.0].map(|bits| {
        let report =
            scene.quantize_to(scene.path(&format!("{bits}.gguf")), Recipe::default().bits(bits));
        report.unwrap().error.unwrap().snr_db()
    });
    assert!(roomy >= snug, "{roomy} against {snug}");
}
