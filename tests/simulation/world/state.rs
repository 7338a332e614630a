//! A subtask's state twice over: in a backend, and in plain collections that say what is right.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use fastrand::Rng;
use tidelog::state::{EventTime, ListState, MapState, OperatorList, Timers, ValueState};
use tidelog::{Backend, ErrorKind, Job, Result, Router, Subtask};

/// A whole job's state, by operator.
pub type State = BTreeMap<&'static str, Content>;

/// What an operator holds, or one subtask of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Content {
    values: BTreeMap<u32, Rc<str>>,
    lists: BTreeMap<u32, Vec<u64>>,
    maps: BTreeMap<u32, BTreeMap<u8, u64>>,
    /// Time and key.
    timers: BTreeSet<(u64, u32)>,
    /// Operator state, sorted, since a rescale deals it out anew.
    items: Vec<Rc<str>>,
}

impl Content {
    /// Returns the keyed state of `keys`, with no operator state.
    fn select(&self, keys: &[u32]) -> Self {
        let mut part = Self { items: Vec::new(), ..self.clone() };
        let is_selected = |key: &u32| keys.binary_search(key).is_ok();
        part.values.retain(|key, _| is_selected(key));
        part.lists.retain(|key, _| is_selected(key));
        part.maps.retain(|key, _| is_selected(key));
        part.timers.retain(|(_, key)| is_selected(key));
        part
    }

    pub fn add(&mut self, part: &Self) {
        let part = part.clone();
        self.values.extend(part.values);
        self.lists.extend(part.lists);
        self.maps.extend(part.maps);
        self.timers.extend(part.timers);
        self.items.extend(part.items);
        self.items.sort();
    }
}

pub struct Task {
    pub operator: &'static str,
    pub model: Content,
    /// `None` once it has finished.
    pub backend: Option<Backend<u32>>,
    /// How many of its reads have had to wait for the DFS.
    pub wait_count: u64,
    keys: Vec<u32>,
    value: ValueState<String>,
    list: ListState<u64>,
    map: MapState<u8, u64>,
    timers: Timers<EventTime>,
    items: OperatorList<String>,
}

impl Task {
    /// Opens a backend for its share of the keys below `keys`, and reads what it restored. With
    /// `assumed`, it takes its keyed state from that instead, so that the job goes on while it
    /// downloads.
    pub async fn open(
        job: &Job,
        operator: &'static str,
        subtask: Subtask,
        keys: u32,
        assumed: Option<&Content>,
    ) -> Result<Self> {
        let mut backend = job.subtask_backend::<u32>(operator, subtask).await?;
        let mut router = Router::new(job.key_groups(), subtask.count)?;
        let mut states = backend.states();
        let mut task = Self {
            operator,
            model: Content::default(),
            wait_count: 0,
            keys: (0..keys).filter(|key| router.subtask(key).unwrap() == subtask.index).collect(),
            value: states.value("value")?,
            list: states.list("list")?,
            map: states.map("map")?,
            timers: states.event_timers("timers")?,
            items: states.split_list("items")?,
            backend: Some(backend),
        };
        task.model = match assumed {
            Some(content) => Content { items: task.read_items()?, ..content.select(&task.keys) },
            None => task.read().await?,
        };
        Ok(task)
    }

    /// All that the backend holds. Timers can be read only by firing them, so they are set again.
    pub async fn read(&mut self) -> Result<Content> {
        if self.backend.is_none() {
            return Ok(self.model.clone());
        }
        let mut found = Content { items: self.read_items()?, ..Content::default() };
        for key in self.keys.clone() {
            found.add(&self.retry_read(|task| task.read_key(key)).await?);
        }
        let timers = self.timers;
        while let Some(timer) =
            self.retry_read(|task| timers.fire(task.get_backend(), u64::MAX)).await?
        {
            found.timers.insert((timer.time, timer.key));
        }
        for (time, key) in &found.timers {
            self.retry_read(|task| timers.set(&mut task.get_backend().key(key), *time)).await?;
        }
        Ok(found)
    }

    /// Compares one key with the model.
    pub async fn check_key(&mut self, rng: &mut Rng) -> Result<()> {
        let Some(&key) = rng.choice(&self.keys).filter(|_| self.backend.is_some()) else {
            return Ok(());
        };
        let expected = Content { timers: BTreeSet::new(), ..self.model.select(&[key]) };
        assert!(
            self.retry_read(|task| task.read_key(key)).await? == expected,
            "key {key} is wrong"
        );
        Ok(())
    }

    /// Repeats a read until the state that it needs has arrived from the DFS.
    async fn retry_read<T>(&mut self, mut read: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        let mut backoff_ms = 2;
        loop {
            match read(self) {
                Err(cause) if cause.kind() == ErrorKind::Unavailable => self.wait_count += 1,
                result => return result,
            }
            tokio::time::sleep(crate::ms(backoff_ms)).await;
            backoff_ms = 500.min(2 * backoff_ms);
        }
    }

    fn get_backend(&mut self) -> &mut Backend<u32> {
        self.backend.as_mut().unwrap()
    }

    fn read_key(&mut self, key: u32) -> Result<Content> {
        let (mut found, keyed) =
            (Content::default(), &mut self.backend.as_mut().unwrap().key(&key));
        found.values.extend(self.value.get(keyed)?.map(|value| (key, value.into())));
        found.lists.insert(key, self.list.get(keyed)?);
        found.maps.insert(key, self.map.iter(keyed).collect::<Result<_>>()?);
        found.lists.retain(|_, list| !list.is_empty());
        found.maps.retain(|_, map| !map.is_empty());
        Ok(found)
    }

    fn read_items(&self) -> Result<Vec<Rc<str>>> {
        let items = self.items.get(self.backend.as_ref().unwrap())?;
        let mut items = Vec::from_iter(items.into_iter().map(Rc::from));
        items.sort();
        Ok(items)
    }

    /// Sets one value, if the subtask has any key.
    pub fn set(&mut self, rng: &mut Rng, longest: usize) -> Result<()> {
        let (Some(backend), Some(&key)) = (&mut self.backend, rng.choice(&self.keys)) else {
            return Ok(());
        };
        let value = text(rng, longest);
        self.value.set(&mut backend.key(&key), &value)?;
        self.model.values.insert(key, value.into());
        Ok(())
    }

    /// Makes one change of any kind, unless that would wait for the DFS.
    pub fn change(&mut self, rng: &mut Rng, longest: usize) -> Result<()> {
        match self.try_change(rng, longest) {
            Err(cause) if cause.kind() == ErrorKind::Unavailable => Ok(()),
            result => result,
        }
    }

    fn try_change(&mut self, rng: &mut Rng, longest: usize) -> Result<()> {
        let (Some(backend), Some(&key)) = (&mut self.backend, rng.choice(&self.keys)) else {
            return Ok(());
        };
        let (model, number, entry) = (&mut self.model, rng.u64(..1000), rng.u8(..4));
        match rng.u32(..100) {
            0..4 => {
                self.value.clear(&mut backend.key(&key))?;
                model.values.remove(&key);
            }
            4..20 => {
                self.list.push(&mut backend.key(&key), &number)?;
                model.lists.entry(key).or_default().push(number);
            }
            20..23 => {
                self.list.clear(&mut backend.key(&key))?;
                model.lists.remove(&key);
            }
            23..35 => {
                self.map.put(&mut backend.key(&key), &entry, &number)?;
                model.maps.entry(key).or_default().insert(entry, number);
            }
            35..39 => {
                self.map.remove(&mut backend.key(&key), &entry)?;
                model.maps.entry(key).or_default().remove(&entry);
                model.maps.retain(|_, map| !map.is_empty());
            }
            39..43 => {
                self.timers.set(&mut backend.key(&key), number)?;
                model.timers.insert((number, key));
            }
            43..46 => {
                if let Some(timer) = self.timers.fire(backend, number)? {
                    model.timers.remove(&(timer.time, timer.key));
                }
            }
            46..50 => {
                // Some are too large for a marker, and are stored beside it.
                let item = text(rng, 20).repeat(if number < 100 { 2000 } else { 1 });
                model.items.truncate(2);
                model.items.push(item.into());
                model.items.sort();
                self.items.replace(backend, model.items.iter().map(|item| item.to_string()))?;
            }
            _ => self.set(rng, longest)?,
        }
        Ok(())
    }
}

/// The state that these subtasks have between them.
pub fn state_of(tasks: &[Task]) -> State {
    let mut state = State::new();
    for task in tasks {
        state.entry(task.operator).or_default().add(&task.model);
    }
    state
}

/// It hardly compresses, so that little state fills many packs.
pub fn text(rng: &mut Rng, longest: usize) -> String {
    let mut bytes = vec![0; rng.usize(longest / 2..=longest)];
    rng.fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte &= 0x7f);
    String::from_utf8(bytes).unwrap()
}
