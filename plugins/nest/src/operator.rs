//! Joins each parent, the left row, to all of its children, and gives it their array.
//!
//! `stored_rows::Join` describes the state. The children are indexed like the parents: an entry's
//! key is `J`, the join key and the child's key in the state, and it has no value.

use plugin_sdk::{Column, Result, Row, Scan, Shape, State, Type, Value};
use stored_rows::{
    IndexScan, JoinColumns, JoinContext, JoinOperator, LEFT_INDEX, RIGHT_INDEX, StoredTable,
    add_column, is_in_scope,
};

use crate::Config;
use crate::array::ArrayLayout;

pub struct OneToMany {
    pub config: Config,
    pub layout: ArrayLayout,
}

impl JoinOperator for OneToMany {
    const LEFT_ROWS: u8 = b'P';
    const RIGHT_ROWS: u8 = b'L';
    const PROJECTION_KEY: &[u8] = b"A";
    const TRIMS_RIGHT: bool = false;

    type Projection = ArrayLayout;

    fn bind(&mut self, children: &StoredTable, _: &JoinColumns, _: bool) -> Result<()> {
        self.layout = ArrayLayout::new(children, &self.config)?;
        Ok(())
    }

    fn projection(&self) -> &ArrayLayout {
        &self.layout
    }

    fn add_columns(&self, output: &mut Shape) -> Result<()> {
        let mut array = Column::new(&self.config.r#as, Type::Json);
        array.members =
            self.layout.columns.iter().map(|column| column.copy_as(&column.name)).collect();
        add_column(output, array)
    }

    fn emit_left(
        &self,
        context: &mut JoinContext,
        mut old: Option<Row>,
        mut new: Option<Row>,
    ) -> Result<()> {
        let on = &context.inputs.left.on;
        let mut old_array: Option<(Option<Vec<u8>>, Value)> = None;
        if let Some(row) = &mut old {
            let key = on.key(RIGHT_INDEX, row)?;
            let array = read_array(context, key.as_deref(), &self.layout)?;
            row.set_exact(&self.config.r#as, array.clone());
            old_array = Some((key, array));
        }
        if let Some(row) = &mut new {
            let key = on.key(RIGHT_INDEX, row)?;
            let array = match old_array {
                Some((old_key, array)) if old_key == key => array,
                _ => read_array(context, key.as_deref(), &self.layout)?,
            };
            row.set_exact(&self.config.r#as, array);
        }
        emit(context, old, new)
    }

    fn replace_right(
        &self,
        context: &mut JoinContext,
        old: Option<Row>,
        new: Option<Row>,
    ) -> Result<()> {
        let (inputs, on) = (context.inputs, &context.inputs.right.on);
        // Each join key that has a parent: its prefix in either index, and its array until now.
        let mut affected: Vec<(Vec<u8>, Vec<u8>, Value)> = Vec::new();
        for child in old.iter().chain(&new) {
            let keys = on.key(LEFT_INDEX, child)?.zip(on.key(RIGHT_INDEX, child)?);
            let Some((parents, children)) = keys else { continue };
            let is_new = affected.iter().all(|(seen, ..)| *seen != parents);
            if is_new && context.state.next_page(&mut Scan::prefix(&parents)).is_some() {
                let before = read_array(context, Some(&children), &self.layout)?;
                affected.push((parents, children, before));
            }
        }
        inputs.right_table()?.store(
            (RIGHT_INDEX, on),
            old.as_ref(),
            new.as_ref(),
            context.state,
        )?;
        for (parents, children, before) in affected {
            let arrays = [before, read_array(context, Some(&children), &self.layout)?];
            let mut parents = IndexScan::new(&parents);
            while let Some(stored) = parents.next(context.state) {
                self.emit_update(context, inputs.left_table()?.decode(&stored)?, &arrays)?;
            }
        }
        Ok(())
    }

    fn truncate_right(&self, context: &mut JoinContext, emitted: &ArrayLayout) -> Result<()> {
        let (table, scope) = (context.inputs.right_table()?, context.cause.scope()?);
        self.update_all(context, |context, key| {
            let stored = read_children(context.state, Some(key));
            let children = stored.iter().map(|child| table.decode_as(child, emitted.version));
            let children: Vec<Row> = children.collect::<Result<_>>()?;
            let mut kept = Vec::new();
            for child in &children {
                let is_gone = scope.as_ref().map_or(Ok(true), |scope| is_in_scope(scope, child))?;
                kept.extend((!is_gone).then(|| child.clone()));
            }
            Ok([emitted.array(&children)?, emitted.array(&kept)?])
        })?;
        table.truncate((RIGHT_INDEX, &context.inputs.right.on), scope.as_ref(), context.state)
    }

    fn needs_rewrite(
        &self,
        emitted: &ArrayLayout,
        children: &mut StoredTable,
        _: &mut State,
    ) -> Result<bool> {
        Ok(self.layout.differs_from(emitted, children))
    }

    fn rewrite(&self, context: &mut JoinContext, emitted: &ArrayLayout) -> Result<()> {
        self.update_all(context, |context, key| {
            Ok([
                read_array(context, Some(key), emitted)?,
                read_array(context, Some(key), &self.layout)?,
            ])
        })
    }
}

impl OneToMany {
    /// Updates every parent, with the old and the new array that `arrays` gives for its join key. It
    /// uses the stored join keys, because DDL may have changed the columns that they were made of.
    fn update_all(
        &self,
        context: &mut JoinContext,
        mut arrays: impl FnMut(&mut JoinContext, &[u8]) -> Result<[Value<'static>; 2]>,
    ) -> Result<()> {
        let left = &context.inputs.left;
        let Some(table) = left.table.as_ref().filter(|table| table.is_valid()) else {
            return Ok(());
        };
        let mut scan = Scan::prefix(&[LEFT_INDEX]);
        while let Some(page) = context.state.next_page(&mut scan) {
            for (mut entry, _) in page {
                entry[0] = RIGHT_INDEX;
                let (children, parent) = left.on.split(&entry);
                let arrays = arrays(context, children)?;
                if let Some(stored) = context.state.get(parent) {
                    self.emit_update(context, table.decode(&stored)?, &arrays)?;
                }
            }
        }
        Ok(())
    }

    fn emit_update(
        &self,
        context: &mut JoinContext,
        parent: Row,
        [old, new]: &[Value; 2],
    ) -> Result<()> {
        if old == new {
            return Ok(());
        }
        let (mut before, mut after) = (parent.clone(), parent);
        before.set_exact(&self.config.r#as, old.borrowed());
        after.set_exact(&self.config.r#as, new.borrowed());
        emit(context, Some(before), Some(after))
    }
}

fn emit(context: &mut JoinContext, before: Option<Row>, after: Option<Row>) -> Result<()> {
    if let Some(event) = context.cause.derive(context.inputs.output()?, before, after) {
        context.out.emit(&event);
    }
    Ok(())
}

/// The array of the children with this join key, which is `None` where a part of it is NULL.
fn read_array(
    context: &mut JoinContext,
    key: Option<&[u8]>,
    layout: &ArrayLayout,
) -> Result<Value<'static>> {
    let (inputs, stored) = (context.inputs, read_children(context.state, key));
    let children =
        stored.iter().map(|child| inputs.right_table()?.decode_as(child, layout.version));
    layout.array(&children.collect::<Result<Vec<_>>>()?)
}

fn read_children(state: &mut State, key: Option<&[u8]>) -> Vec<Vec<u8>> {
    let Some(mut children) = key.map(IndexScan::new) else { return Vec::new() };
    std::iter::from_fn(|| children.next(state)).collect()
}
