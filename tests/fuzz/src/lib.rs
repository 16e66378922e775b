//! Damages valid inputs, and gives them to a parser, which must not panic.
//!
//! A test tries a fixed number of inputs, the same ones each time. `FLEETD_FUZZ_SECONDS` keeps each one going for that
//! long, and `FLEETD_SEED` gives other inputs. It does not see coverage: it breeds from what the parser accepts.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

const INPUTS: usize = 1000;
const POOL: usize = 200;
const LONGEST: usize = 8 << 10;

/// What parsers tend to trip over, with a space between each two.
const PIECES: &str = "\n \r\n \t \0 \u{feff} é 𝄞 \u{2028} \u{1b} İ : - -1 0 , . .. / \\ # ' \" ( ) [ ] { } < > & * ! ? | % = @ $ \
                      ~ {{ }} {% %} --- << &a *a 255 65536 4294967296 18446744073709551615 99999999999999999999999 1e999";

/// Seeded random numbers (SplitMix64).
pub struct Dice(u64);

impl Default for Dice {
    fn default() -> Self {
        Self(setting("FLEETD_SEED").unwrap_or(1))
    }
}

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % bound.max(1)
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.below(256) as u8).collect()
    }

    fn span(&mut self, length: usize, longest: usize) -> std::ops::Range<usize> {
        let start = self.below(length + 1);
        start..length.min(start + self.below(longest + 1))
    }

    fn damage(&mut self, input: &mut Vec<u8>, other: &[u8]) {
        let piece = PIECES.split(' ').nth(self.below(PIECES.split(' ').count())).unwrap_or_default().as_bytes();
        let longest = [0, 1, 4, 40][self.below(4)];
        let place = self.span(input.len(), longest);
        let new = match self.below(12) {
            0 => return input.truncate(place.start),
            1 => input[place.clone()].repeat(2 << self.below(9)),
            2 => self.bytes(place.len()),
            3 => Vec::new(),
            4 => b" ".into(),
            5..8 => other[self.span(other.len(), 40)].into(),
            _ => piece.into(),
        };
        input.splice(place, new);
        input.truncate(LONGEST);
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// `accepts` must accept every sample.
pub fn bytes(samples: &[impl AsRef<[u8]>], mut accepts: impl FnMut(&[u8]) -> bool) {
    let mut pool: Vec<Vec<u8>> = samples.iter().map(|sample| sample.as_ref().into()).collect();
    pool.iter().for_each(|sample| assert!(accepts(sample), "this sample is refused: {}", sample.escape_ascii()));
    let (mut dice, mut tried) = (Dice::default(), 0);
    let end = Instant::now() + Duration::from_secs(setting("FLEETD_FUZZ_SECONDS").unwrap_or(0));
    while tried < INPUTS || Instant::now() < end {
        let parents = [samples.len(), pool.len()][dice.below(2)];
        let (mut input, other) = (pool[dice.below(parents)].clone(), &pool[dice.below(pool.len())]);
        (0..=dice.below(3)).for_each(|_| dice.damage(&mut input, other));
        match catch_unwind(AssertUnwindSafe(|| accepts(&input))) {
            Err(_) => panic!("input {tried} was {:?}", String::from_utf8_lossy(&input)),
            Ok(true) if pool.len() < samples.len() + POOL => pool.push(input),
            Ok(true) => pool[samples.len() + dice.below(POOL)] = input,
            Ok(false) => {}
        }
        tried += 1;
    }
    println!("{tried} inputs");
}

pub fn texts(samples: &[&str], mut accepts: impl FnMut(&str) -> bool) {
    bytes(samples, |input| accepts(&String::from_utf8_lossy(input)));
}
