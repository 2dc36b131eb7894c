/* Every operator and public function. The includer defines both macros:
 *   OPERATOR(its op_definition)
 *   FUNCTION(public name, argument struct, its op_function) */
