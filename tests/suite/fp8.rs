//! Plain FP8 beside MX: its codes and scales, a source's FP8, and its place in mixes and calibration.

use microscale::element::E4M3;
use microscale::ndarray::{Array2, Ix2};
use microscale::{Encoding, Format, Fp8Format, Gpu, Layout, Plan, Recipe, Target};
use serde_json::json;

use crate::support::*;

const O: &str = "model.layers.0.self_attn.o_proj.weight";

fn stored(folder: &std::path::Path, name: &str) -> Raw {
    raws_of(folder).into_iter().find(|tensor| tensor.name == name).unwrap()
}

#[test]
fn each_row_or_tile_is_rounded_to_nearest_under_its_own_scale() {
    let mut weights = random(&[256, 384], 1);
    weights.indexed_iter_mut().for_each(|(at, value)| *value *= (1 + at[0] + 3 * at[1]) as f32);
    let scene = Scene::model(llama_config(), &[in_bf16(UP, &weights)]);
    let weights = scene.open().unwrap().array(UP).unwrap().into_dimensionality::<Ix2>().unwrap();

    for (format, tile) in [(Fp8Format::PerChannel, (1, 384)), (Fp8Format::Block, (128, 128))] {
        let out = scene.path(&format.to_string());
        scene.quantize_to(&out, Recipe::new(format)).unwrap();
        let scale_of = |amax: f32| match format {
            Fp8Format::Block => (amax / 448.0).log2().ceil().exp2(),
            _ => amax / 448.0,
        };
        let tiles = weights.exact_chunks(tile).into_iter();
        let scales: Vec<_> = tiles
            .map(|tile| scale_of(tile.fold(0.0, |amax, value| value.abs().max(amax))))
            .collect();
        let scales = Array2::from_shape_vec((256 / tile.0, 384 / tile.1), scales).unwrap();
        let codes = weights.indexed_iter().map(|((row, column), value)| {
            E4M3::from_f32(value / scales[[row / tile.0, column / tile.1]]).to_bits()
        });

        let found = stored(&out, &format!("{UP}_scale"));
        assert_eq!(found.shape, scales.shape());
        assert_eq!(found.bytes, bytemuck::cast_slice::<_, u8>(scales.as_slice().unwrap()));
        assert_eq!(stored(&out, UP).bytes, codes.collect::<Vec<_>>());
    }
}

#[test]
fn a_matrix_that_fills_no_whole_tiles_stays_dense() {
    let scene = Scene::model(llama_config(), &[dense(UP, &[128, 160]), dense(O, &[128, 128])]);
    let report = scene.quantize(Recipe::new(Fp8Format::Block)).unwrap();
    let kept: Vec<_> = report.tensors.iter().filter_map(|tensor| tensor.kept.as_ref()).collect();
    assert!(kept.len() == 1 && kept[0].contains("does not fill tiles of 128"), "{kept:?}");
}

/// Two weights as DeepSeek stores them, under scales that are no powers of two.
fn published() -> Scene {
    let weight = |name: &str| {
        let codes: Vec<_> = (0..256 * 128).map(|index| (index % 127) as u8).collect();
        let scales = in_f32(&format!("{name}_scale_inv"), &[2, 1], &[0.003, 0.007]);
        [raw(name, "F8_E4M3", &[256, 128], codes), scales]
    };
    let method = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let config = json!({"model_type": "llama", "quantization_config": method});
    Scene::model(config, &[weight(O), weight(UP)].concat())
}

#[test]
fn a_sources_fp8_that_is_kept_or_asked_for_passes_through() {
    let scene = published();
    let recipes =
        [Recipe::new(Format::NVFP4).keep(O), Recipe::new(Format::NVFP4).set(O, Fp8Format::Block)];
    for (number, recipe) in recipes.into_iter().enumerate() {
        for layout in [Layout::COMPRESSED_TENSORS, Layout::MODELOPT, Layout::QUARK] {
            let out = scene.path(&format!("{layout} {number}"));
            scene.quantize_to(Target::new(&out).layout(layout), recipe.clone()).unwrap();
            assert_eq!(stored(&out, O).bytes, stored(&scene.source, O).bytes);
            let scales = stored(&scene.source, &format!("{O}_scale_inv"));
            assert_eq!(stored(&out, &format!("{O}_scale")).bytes, scales.bytes);
        }
    }
}

#[test]
fn fp8_is_widened_only_with_a_warning_and_refused_where_it_has_no_place() {
    let scene = published();
    let to_mlx = || Target::new(&scene.out).layout(Layout::MLX);
    assert_fails(scene.quantize_to(to_mlx(), Recipe::new(Fp8Format::PerChannel)), &["fp8", "mlx"]);
    let report = scene.quantize_to(to_mlx(), Recipe::new(Format::MXFP4).keep(O)).unwrap();
    assert!(report.warnings.concat().contains("widen"), "{:?}", report.warnings);
}

#[test]
fn a_mix_for_a_gpu_takes_fp8_and_its_recipe_gives_the_same_bytes() {
    let scene = Scene::copy_of(LLAMA);
    let source = scene.open().unwrap();
    let plan =
        Plan::quantize(&source, &scene.out, Recipe::default().gpu(Gpu::Hopper).bits(9.0)).unwrap();
    std::fs::write(scene.path("recipe.json"), plan.recipe().unwrap().to_json()).unwrap();
    let report = plan.run().unwrap();
    let fp8 = Some(Encoding::Fp8(Fp8Format::PerChannel));
    assert!(report.tensors.iter().any(|tensor| tensor.encoding == fp8), "{report}");
    scene
        .quantize_to(scene.path("again"), Recipe::read(scene.path("recipe.json")).unwrap())
        .unwrap();
    assert_eq!(without_card(&scene.path("again")), without_card(&scene.out));
}

#[test]
fn a_stack_that_cannot_be_split_is_refused() {
    let stack = "model.layers.0.self_attention.experts.input_linear.weight";
    let scene = Scene::model(json!({"model_type": "jetmoe"}), &[dense(stack, &[4, 64, 32])]);
    assert_fails(scene.quantize(Recipe::new(Fp8Format::PerChannel)), &[stack, "only matrices"]);
}
