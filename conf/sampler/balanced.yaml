# Each class is drawn equally often.
kind: balanced
column: null # what to balance by; null: the target
function: null # or the dotted name of a function from an example to its class
