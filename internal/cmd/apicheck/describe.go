package main

import (
	"fmt"
	"go/types"
	"slices"
	"strings"
)

// A listing has a line for each fact about a package that a user's program can
// depend on. A compatible change only adds lines.
type listing struct {
	pkg   *types.Package
	lines []string
}

// describe lists the API of pkg. It fails if that mentions an internal type,
// which users could reach and the listing would not cover.
func describe(pkg *types.Package) ([]string, error) {
	l := listing{pkg: pkg}
	for _, name := range pkg.Scope().Names() {
		if obj := pkg.Scope().Lookup(name); obj.Exported() {
			l.object(obj)
		}
	}
	if i := slices.IndexFunc(l.lines, isInternal); i >= 0 {
		return nil, fmt.Errorf("an internal type is exposed: %s", l.lines[i])
	}
	return l.lines, nil
}

func (l *listing) add(name, format string, args ...any) {
	l.lines = append(l.lines, qualify(l.pkg)+"."+name+" "+fmt.Sprintf(format, args...))
}

func qualify(p *types.Package) string {
	if isInternal(p.Path()) {
		return p.Path()
	}
	return strings.TrimPrefix(p.Path(), module)
}

func (l *listing) object(obj types.Object) {
	switch obj := obj.(type) {
	case *types.Const:
		l.add(obj.Name(), "const %s = %s", spell(obj.Type()), obj.Val().ExactString())
	case *types.Var:
		l.add(obj.Name(), "var %s", spell(obj.Type()))
	case *types.Func:
		l.add(obj.Name(), "%s", spell(obj.Type()))
	case *types.TypeName:
		if obj.IsAlias() {
			l.add(obj.Name(), "type = %s", spell(types.Unalias(obj.Type())))
		} else {
			l.definedType(obj.Name(), obj.Type())
		}
	}
}

func (l *listing) definedType(name string, t types.Type) {
	switch u := t.Underlying().(type) {
	case *types.Struct:
		l.add(name, "type struct")
		if l.fields(name, t, u) > 0 && types.Comparable(t) {
			l.add(name, "is comparable")
		}
	case *types.Interface:
		// One line names them all, since a new method breaks every implementation.
		var names []string
		for m := range u.Methods() {
			names = append(names, m.Name())
		}
		l.add(name, "type interface { %s }", strings.Join(names, ", "))
	default:
		l.add(name, "type %s", spell(u))
	}
	for kind, receiver := range map[string]types.Type{"method": t, "pointer-method": types.NewPointer(t)} {
		for m := range types.NewMethodSet(receiver).Methods() {
			obj := m.Obj()
			if obj.Exported() && (receiver == t || types.NewMethodSet(t).Lookup(nil, obj.Name()) == nil) {
				l.add(name+"."+obj.Name(), "%s %s", kind, spell(obj.Type()))
			}
		}
	}
}

// fields lists the exported fields of t that come from s, and counts them.
func (l *listing) fields(name string, t types.Type, s *types.Struct) (n int) {
	for f := range s.Fields() {
		if found, _, _ := types.LookupFieldOrMethod(t, true, nil, f.Name()); f.Exported() && found == f {
			l.add(name+"."+f.Name(), "field %s", spell(f.Type()))
			n++
		}
		embedded := f.Type()
		if p, ok := embedded.(*types.Pointer); ok {
			embedded = p.Elem()
		}
		if inner, ok := embedded.Underlying().(*types.Struct); ok && f.Embedded() && inner != s {
			n += l.fields(name, t, inner)
		}
	}
	return n
}

// spell writes a type without the names of its parameters, which may change.
func spell(t types.Type) string { return types.TypeString(unnamed(t), qualify) }

func unnamed(t types.Type) types.Type {
	sig, ok := t.(*types.Signature)
	if !ok {
		return t
	}
	strip := func(list *types.Tuple) *types.Tuple {
		var vars []*types.Var
		for v := range list.Variables() {
			vars = append(vars, types.NewParam(0, nil, "", unnamed(v.Type())))
		}
		return types.NewTuple(vars...)
	}
	return types.NewSignatureType(nil, nil, nil, strip(sig.Params()), strip(sig.Results()), sig.Variadic())
}
