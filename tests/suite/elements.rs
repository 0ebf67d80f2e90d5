//! The scalar codec against ml_dtypes and gfloat.

use microscale::element::*;
use microscale::half::{bf16, f16};
use serde_json::Value;

/// The digest of `scripts/make_fixtures/numbers.py`.
fn digest(values: impl Iterator<Item = f64>) -> u64 {
    let bits =
        values.map(|value| if value.is_nan() { 0x7FC0_0000 } else { (value as f32).to_bits() });
    bits.zip((1..).step_by(2))
        .fold(0, |sum: u64, (bits, weight): (_, u64)| sum.wrapping_add(u64::from(bits) * weight))
}

fn values(ty: NumberType) -> impl Iterator<Item = f64> {
    (0..).map_while(move |code| ty.decode(code))
}

/// Every f16 and bf16; then each value and tie of the type, with its f32 and f64 neighbours.
fn probes(ty: NumberType) -> Vec<f64> {
    let mut grid: Vec<_> = values(ty).filter(|value| value.is_finite()).map(f64::abs).collect();
    grid.sort_by(f64::total_cmp);
    grid.dedup();
    grid.push(2.0 * grid[grid.len() - 1] - grid[grid.len() - 2]);
    let edges: Vec<_> =
        grid.iter().copied().chain(grid.windows(2).map(|pair| pair[0].midpoint(pair[1]))).collect();
    let nudges: [fn(f64) -> f64; 5] = [
        |x| x,
        |x| (x as f32).next_down().into(),
        |x| (x as f32).next_up().into(),
        f64::next_down,
        f64::next_up,
    ];
    let near = nudges.iter().flat_map(|nudge| edges.iter().map(move |&edge| nudge(edge)));
    let halves = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f64());
    let brains = (0..=u16::MAX).map(|bits| bf16::from_bits(bits).to_f64());
    let all = halves.chain(brains).chain(near.clone()).chain(near.map(|x| -x));
    all.filter(|&x| match (ty.is_signed(), ty.has_zero()) {
        (true, _) => !x.is_nan(),
        (false, true) => !x.is_nan() && x.is_sign_positive(),
        (false, false) => (ty.min_normal()..=ty.max()).contains(&x),
    })
    .collect()
}

#[test]
fn every_code_and_every_boundary_agrees_with_ml_dtypes_and_gfloat() {
    let fixture: Value =
        serde_json::from_str(include_str!("../../fixtures/numbers/elements.json")).unwrap();
    let modes = [
        ("TiesToEven", Rounding::TiesToEven),
        ("TiesToAway", Rounding::TiesAway),
        ("TowardZero", Rounding::TowardZero),
        ("TowardPositive", Rounding::Up),
        ("TowardNegative", Rounding::Down),
    ];
    for &ty in NumberType::ALL.iter().filter(|ty| ty.bits() <= 8) {
        let expected = &fixture[ty.to_string().to_lowercase().replace(['-', '_'], "")];
        assert_eq!(expected["decode"], digest(values(ty)), "decoding {ty}");
        let inputs = probes(ty);
        for overflow in [Overflow::Saturate, Overflow::NonFinite]
            .into_iter()
            .take(1 + usize::from(ty.has_nan()))
        {
            for (name, mode) in modes {
                let rounded =
                    inputs.iter().map(|&x| ty.decode(ty.encode(x, mode, overflow)).unwrap());
                assert_eq!(
                    expected[format!("{name} {overflow:?}")],
                    digest(rounded),
                    "{ty} {name} {overflow:?}"
                );
            }
        }
    }
}

#[test]
fn ties_toward_zero_gives_the_nearest_value_and_the_smaller_of_two() {
    for ty in [NumberType::E2M1, NumberType::E3M2, NumberType::E4M3_FNUZ] {
        let grid: Vec<_> = values(ty).filter(|value| *value >= 0.0).collect();
        for x in probes(ty).into_iter().filter(|x| (0.0..=ty.max()).contains(x)) {
            let nearest = grid.iter().min_by(|a, b| (*a - x).abs().total_cmp(&(*b - x).abs()));
            assert_eq!(
                ty.decode(ty.encode(x, Rounding::TiesTowardZero, Overflow::Saturate)).as_ref(),
                nearest,
                "{x}"
            );
        }
    }
}

#[test]
fn limits_follow_from_the_encoding() {
    let expected = [
        (NumberType::E2M1, 6.0, 1.0, 0.5),
        (NumberType::E2M3, 7.5, 1.0, 0.125),
        (NumberType::E3M2, 28.0, 0.25, 0.0625),
        (NumberType::E4M3, 448.0, 2_f64.powi(-6), 2_f64.powi(-9)),
        (NumberType::E5M2, 57344.0, 2_f64.powi(-14), 2_f64.powi(-16)),
        (NumberType::E3M4, 15.5, 0.25, 2_f64.powi(-6)),
        (NumberType::E4M3_IEEE, 240.0, 2_f64.powi(-6), 2_f64.powi(-9)),
        (NumberType::E4M3_FNUZ, 240.0, 2_f64.powi(-7), 2_f64.powi(-10)),
        (NumberType::E5M2_FNUZ, 57344.0, 2_f64.powi(-15), 2_f64.powi(-17)),
        (NumberType::E4M3_B11_FNUZ, 30.0, 2_f64.powi(-10), 2_f64.powi(-13)),
        (NumberType::E5M3, 114_688.0, 2_f64.powi(-14), 2_f64.powi(-17)),
        (NumberType::F16, 65504.0, 2_f64.powi(-14), 2_f64.powi(-24)),
        (NumberType::BF16, 3.389_531_389_251_535_5e38, 2_f64.powi(-126), 2_f64.powi(-133)),
    ];
    for (ty, max, normal, subnormal) in expected {
        assert_eq!(
            (ty.max(), ty.min_normal(), ty.min_subnormal()),
            (max, normal, Some(subnormal)),
            "{ty}"
        );
        assert_eq!(ty.has_infinity(), values(ty).any(f64::is_infinite), "{ty}");
        assert_eq!(ty.has_nan(), values(ty).any(f64::is_nan), "{ty}");
        assert_eq!(
            ty.has_negative_zero(),
            values(ty).any(|v| v == 0.0 && v.is_sign_negative()),
            "{ty}"
        );
    }
    assert_eq!((E8M0::MAX.to_f64(), Int8::MAX.to_f64()), (2_f64.powi(127), 127.0 / 64.0));
}

#[test]
fn values_round_once_and_overflow_after_rounding() {
    assert_eq!(E2M1::from_f64(1.25 + 2_f64.powi(-40)).to_f32(), 1.5);
    assert_eq!(E2M1::from_f32(5.01).to_f32(), 6.0);
    assert_eq!(E8M0::from_f32(3.0).to_f32(), 4.0);
    assert_eq!(
        (Int8::from_f32(-2.0).to_bits(), Int8::from_bits(0x80).unwrap().to_f32()),
        (0x81, -2.0)
    );
    let unsaturated = |x| E4M3::from_f32_with(x, Rounding::TiesToEven, Overflow::NonFinite);
    assert!(unsaturated(464.0).to_f32() == 448.0 && unsaturated(470.0).is_nan());
    assert_eq!(E2M1::from_f32(f32::NAN).to_bits(), 0);
}

#[test]
fn number_types_behave_like_built_in_floats() {
    let zero = E4M3::default();
    let nan = E4M3::from_f32(f32::NAN);
    assert!(zero == -zero && !zero.bits_eq(-zero) && zero.total_cmp(&-zero).is_gt());
    assert!(nan.partial_cmp(&nan).is_none() && nan.bits_eq(nan));
    assert_eq!((-E4M3Fnuz::default()).to_bits(), 0);
    for number in E5M2::all().filter(|number| !number.is_nan()) {
        assert!(number.to_string().parse::<E5M2>().unwrap().bits_eq(number));
        assert_eq!(number.cast::<E3M4>().to_bits(), E3M4::from_f64(f64::from(number)).to_bits());
    }
}

#[test]
fn identifiers_are_found_both_ways() {
    for (system, &ty) in
        System::ALL.iter().flat_map(|system| NumberType::ALL.iter().map(move |ty| (system, ty)))
    {
        let Some(id) = system.identify(ty) else { continue };
        // DLPack has one name for IEEE floats of every width.
        assert_eq!(system.find_name(id.name()).ok(), (id.name() != "kDLFloat").then_some(ty));
        assert!(
            id.number()
                .is_none_or(|number| system.find_number(number, Some(ty.bits())).unwrap() == ty)
        );
        assert!(id.number().is_none_or(|number| system.find_number(number, Some(5)).is_err()));
        assert!(system.find_name("e9m9").is_err());
    }
    assert_eq!(
        [NumberType::E4M3, NumberType::E5M2].map(|ty| ty.encode_spirv_literal(127.0).unwrap()),
        [0x70, 0x58]
    );
}
