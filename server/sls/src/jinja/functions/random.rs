//! Randomness. With a seed it is Python's, so that a cron minute does not move when a machine leaves Salt.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::digest::{Digest, hex};
use fleetd_shared::hashing::Algorithm;
use fleetd_shared::{limits, sync};
use minijinja::Value;

use super::Functions;
use crate::jinja::Outcome;
use crate::jinja::arguments::{Argument, bind};
use crate::jinja::errors::fail;
use crate::jinja::python::objects::List;
use crate::jinja::scope::Compilation;

pub(super) const FUNCTIONS: Functions = &[
    ("random.get_str", password),
    ("random.rand_int", integer),
    ("random.sample", sample),
    ("random.seed", for_this_machine),
    ("random.shuffle", shuffle),
];

trait Source {
    fn word(&mut self) -> u32;

    /// Takes as many bits as the bound has until they are below it, as Python does.
    fn below(&mut self, bound: u64) -> Outcome<u64> {
        let bits = bound.checked_ilog2().ok_or_else(|| fail("there is nothing to choose from"))? + 1;
        loop {
            let low = u64::from(self.word() >> 32u32.saturating_sub(bits));
            let number = if bits > 32 { low | u64::from(self.word() >> (64 - bits)) << 32 } else { low };
            if number < bound {
                return Ok(number);
            }
        }
    }
}

/// Unpredictable, yet the same each time that a compile is replayed with another answer from the machine.
pub(crate) struct Dice(pub Digest);

impl Dice {
    pub fn stir(&mut self, more: &str) {
        self.0 = Digest::of([self.0.as_bytes(), more.as_bytes()].concat());
    }
}

impl Source for &Compilation {
    fn word(&mut self) -> u32 {
        let mut dice = sync::lock(&self.dice);
        dice.stir("");
        u32::from_le_bytes(std::array::from_fn(|index| dice.0.as_bytes()[index]))
    }
}

const WORDS: usize = 624;

/// The Mersenne Twister, MT19937.
struct Twister {
    state: [u32; WORDS],
    next: usize,
}

impl Twister {
    fn seeded(seed: &Value) -> Self {
        let bytes = match seed.as_i64().filter(|_| seed.is_integer()) {
            Some(number) => number.unsigned_abs().to_be_bytes().into(),
            None => [seed.to_string().into_bytes(), Algorithm::Sha512.of(seed.to_string().as_bytes())].concat(),
        };
        let significant = &bytes[bytes.iter().position(|byte| *byte != 0).unwrap_or(bytes.len() - 1)..];
        let key: Vec<u32> =
            significant.rchunks(4).map(|word| word.iter().fold(0, |sum, byte| sum << 8 | u32::from(*byte))).collect();

        let spread = |word: u32, factor: u32| (word ^ word >> 30).wrapping_mul(factor);
        let mut state = [19_650_218; WORDS];
        (1..WORDS).for_each(|at| state[at] = spread(state[at - 1], 1_812_433_253).wrapping_add(at as u32));
        let keyed_steps = key.len().max(WORDS);
        for (step, at) in (1..WORDS).cycle().take(keyed_steps + WORDS - 1).enumerate() {
            let part = step % key.len();
            let (factor, addend) = match step < keyed_steps {
                true => (1_664_525, key[part].wrapping_add(part as u32)),
                false => (1_566_083_941, (at as u32).wrapping_neg()),
            };
            state[at] = (state[at] ^ spread(state[at - 1], factor)).wrapping_add(addend);
            if at == WORDS - 1 {
                state[0] = state[at];
            }
        }
        state[0] = 1 << 31;
        Self { state, next: 0 }
    }
}

impl Source for Twister {
    fn word(&mut self) -> u32 {
        let (state, at) = (&mut self.state, self.next);
        self.next = (at + 1) % WORDS;
        let joined = state[at] & 1 << 31 | state[self.next] & !(1 << 31);
        state[at] = state[(at + 397) % WORDS] ^ joined >> 1 ^ ((joined & 1) * 0x9908_b0df);
        let word = state[at] ^ state[at] >> 11;
        let word = word ^ word << 7 & 0x9d2c_5680;
        let word = word ^ word << 15 & 0xefc6_0000;
        word ^ word >> 18
    }
}

fn source<'a>(compilation: &'a Compilation, seed: Option<Value>) -> Box<dyn Source + 'a> {
    seed.map_or_else(|| Box::new(compilation) as Box<dyn Source>, |seed| Box::new(Twister::seeded(&seed)))
}

fn for_this_machine(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [bound, seed] = bind(arguments, ["range", "hash"])?;
    let seed = seed.some().cloned().unwrap_or_else(|| compilation.id.as_str().into());
    Twister::seeded(&seed).below(bound.int_or(10)?.max(0) as u64).map(Value::from)
}

fn integer(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [first, last, seed] = bind(arguments, ["start", "end", "seed"])?;
    let (first, last) = (first.int_or(1)?, last.int_or(10)?);
    let count = last.saturating_sub(first).saturating_add(1).max(0) as u64;
    Ok(first.saturating_add_unsigned(source(compilation, seed.some().cloned()).below(count)?).into())
}

pub(crate) fn choice(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [choices] = bind(arguments, ["seq"])?;
    let choices = choices.items()?;
    Ok(source(compilation, None)
        .below(choices.len() as u64)
        .map_or(Value::UNDEFINED, |at| choices[at as usize].clone()))
}

pub(crate) fn sample(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [values, size, seed] = bind(arguments, ["value", "size", "seed"])?;
    draw(compilation, values.items()?, size.int_or(1)?.max(0) as usize, &seed)
}

pub(crate) fn shuffle(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [values, seed] = bind(arguments, ["value", "seed"])?;
    draw(compilation, values.items()?, values.items()?.len(), &seed)
}

fn draw(compilation: &Compilation, mut pool: Vec<Value>, count: usize, seed: &Argument) -> Outcome {
    if count > pool.len() {
        return Err(fail("the sample is larger than the list"));
    }
    let seed = seed.some().map(|seed| hex(&Algorithm::Sha512.of(seed.to_string().as_bytes())).into());
    let mut source = source(compilation, seed);
    // From a short list Python removes what it draws. From a long one it draws again on a repeat.
    let longest_short = 21 + if count > 5 { 4usize.pow((count * 3 - 1).ilog(4) + 1) } else { 0 };
    if pool.len() <= longest_short {
        let drawn = (0..count).map(|_| source.below(pool.len() as u64).map(|at| pool.swap_remove(at as usize)));
        return drawn.collect::<Outcome<Vec<_>>>().map(List::value);
    }
    let mut places = indexmap::IndexSet::new();
    while places.len() < count {
        places.insert(source.below(pool.len() as u64)? as usize);
    }
    Ok(List::value(places.into_iter().map(|at| pool[at].clone())))
}

fn length(argument: &Argument, default: i64) -> Outcome<usize> {
    let length = usize::try_from(argument.int_or(default)?).ok().filter(|length| *length <= limits::SECRET);
    length.ok_or_else(|| fail(format!("the length must be from 0 to the limit of {}", limits::SECRET)))
}

fn password(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [size, given, lower, upper, digits, punctuation, spaces] =
        bind(arguments, ["length", "chars", "lowercase", "uppercase", "digits", "punctuation", "whitespace"])?;
    let is_wanted = |c: &char| match c {
        'a'..='z' => lower.flag(true),
        'A'..='Z' => upper.flag(true),
        '0'..='9' => digits.flag(true),
        ' ' => spaces.flag(false),
        _ => punctuation.flag(true),
    };
    let choices: Vec<char> =
        given.optional_text()?.map_or_else(|| (' '..='~').filter(is_wanted).collect(), |given| given.chars().collect());
    let mut source = source(compilation, None);
    let letters = (0..length(&size, 20)?).map(|_| source.below(choices.len() as u64).map(|at| choices[at as usize]));
    letters.collect::<Outcome<String>>().map(Value::from)
}

fn bytes(mut compilation: &Compilation, count: usize) -> Vec<u8> {
    (0..count).map(|_| compilation.word() as u8).collect()
}

pub(crate) fn base64_text(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [size] = bind(arguments, ["size"])?;
    let size = length(&size, 32)?;
    Ok(BASE64_STANDARD.encode(bytes(compilation, size))[..size].into())
}

pub(crate) fn hash(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [_, algorithm] = bind(arguments, ["size", "hash_type"])?;
    let algorithm: Algorithm = algorithm.text_or("md5")?.parse().map_err(fail)?;
    Ok(hex(&algorithm.of(&bytes(compilation, 32))).into())
}

pub(crate) fn mac_address(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [prefix] = bind(arguments, ["prefix"])?;
    let prefix = prefix.text_or("AC:DE:48")?.to_owned();
    Ok(bytes(compilation, 3).iter().fold(prefix, |mac, byte| format!("{mac}:{byte:02X}")).into())
}
